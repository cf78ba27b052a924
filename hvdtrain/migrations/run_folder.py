"""What earlier run folders lack, or keep in another way."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.files import read_json
from hvdtrain.runtime.folder.run_folder import RunFolder

if TYPE_CHECKING:  # it imports torch, and a command is read before that
    from hvdtrain.components.source_code import SourceCode

TEXT_CHECKSUM_LENGTH = 8


def best_weights_file(run: RunFolder) -> Path | None:
    """The first release wrote no best.safetensors, but kept its best checkpoint."""
    checkpoint = run.checkpoints / Path(str(read_json(run.summary).get("best_checkpoint"))).name
    return next((file for file in (run.best_weights, checkpoint) if file.is_file()), None)


def stand_in_id(run: RunFolder) -> object:
    """For a run that was given no id. It may be read-only, so it is known by its path and its config's time."""
    return run.path.resolve(), run.config.stat().st_mtime_ns


def upgrade_fingerprints(
    stored: Mapping[str, str], today: Mapping[str, str], code: Mapping[str, "SourceCode"], run: RunFolder
) -> dict[str, str]:
    """The second release stored a checksum of the text, which a comment changes. The saved source decides instead."""
    upgraded = dict(stored)
    for name, fingerprint in stored.items():
        is_of_text = len(fingerprint) == TEXT_CHECKSUM_LENGTH
        if is_of_text and name in code and not code[name].departs_from([run.source_file(name, fingerprint)]):
            upgraded[name] = today[name]
    return upgraded
