"""The variables that `hvdtrain exec` adds for a user's script. A script that calls hvdtrain does without them."""

import json
import os
from collections.abc import Mapping

RECORD = "HVDTRAIN_VARIABLES_BEFORE"  # of each that was added: its earlier value, or null
OF_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def environment_with(added: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **added, RECORD: json.dumps({name: os.environ.get(name) for name in added})}


def as_before(env: Mapping[str, str]) -> Mapping[str, str]:
    """As the launcher left it."""
    if RECORD not in env:
        return env
    restored = {**env, **json.loads(env[RECORD])}
    return {name: value for name, value in restored.items() if value is not None}


def take_back() -> None:
    """So that they do not pass for the user's own choices. The script may still read torch's."""
    before = json.loads(os.environ.get(RECORD, "{}"))
    for name, value in before.items():
        if name not in OF_TORCH:
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
    if before:
        os.environ[RECORD] = json.dumps({name: before[name] for name in OF_TORCH if name in before})
