"""The variables that `hvdtrain exec` adds for a user's script. A script that calls hvdtrain does without them."""

import json
import os
from collections.abc import Mapping

RECORD = "HVDTRAIN_VARIABLES_BEFORE"  # of each that was added: its earlier value, or null
OF_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def environment_with(added: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **added, RECORD: json.dumps({name: os.environ.get(name) for name in added})}


def as_before(env: Mapping[str, str]) -> Mapping[str, str]:
    """The environment as the launcher left it."""
    if RECORD not in env:
        return env
    restored = {**env, **json.loads(env[RECORD])}
    return {name: value for name, value in restored.items() if value is not None}


def take_back() -> None:
    """Removes the added variables, so that they are not mistaken for the user's choices. Those of torch stay."""
    before = json.loads(os.environ.get(RECORD, "{}"))
    for name, value in before.items():
        if name not in OF_TORCH:
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
    if before:
        os.environ[RECORD] = json.dumps({name: before[name] for name in OF_TORCH if name in before})
