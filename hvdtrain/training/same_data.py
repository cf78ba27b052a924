"""How a run knows its data again: by the fingerprint of its names and labels, and by its images' content."""

from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.index_cache import Begun
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import identities
from hvdtrain.errors import JobError
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.text import shell_word

CONTENT = "data_content"  # its name in a checkpoint and in the summary
FACTS = ("dataset", "train_samples", "val_samples", "fingerprint")


class DataContent:
    """A checkpoint's digest leaves out the images that were unreadable, so that they may be repaired."""

    def __init__(self, dataset: Dataset, skipped: SkippedImages) -> None:
        self._content = dataset.content
        self._skipped = skipped
        self._of_all = identities.of_rows(dataset.content, np.arange(len(dataset.content)))

    def state_dict(self) -> dict[str, Any]:
        rows = list(self._skipped.state_dict()["rows"]) if len(self._content) else []
        digest = (self._of_all - identities.of_rows(self._content, np.array(rows, np.int64))) % 2**64
        return {"digest": f"{digest:016x}" if len(self._content) else "", "without_rows": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`has_other_content` has compared it."""

    def summary_fields(self) -> dict[str, str]:
        return {CONTENT: f"{self._of_all:016x}"} if len(self._content) else {}


def dataset_facts(dataset: Dataset) -> dict[str, Any]:
    values = (dataset.name, len(dataset.train_rows), len(dataset.val_rows), dataset.fingerprint)
    return dict(zip(FACTS, values, strict=True))


def begun_with(checkpoint: Checkpoint) -> Begun:
    unreadable = checkpoint["skipped_images"]["rows"]
    return Begun(checkpoint["data"]["fingerprint"], checkpoint["card"]["reading_version"], unreadable)


def check_same_names(dataset: Dataset, checkpoint: Checkpoint, run_dir: Path) -> None:
    then = checkpoint["data"]
    now = dataset_facts(dataset)
    changed = [name for name in then if then[name] != now[name]]
    differences = [f"{name} was {then[name]}, and is now {now[name]}" for name in changed]
    if set(changed) - {"dataset"}:
        raise JobError(
            f"{run_dir} holds a run on another data set: {'; '.join(differences)}. Name the same images; "
            f"or use a new --run-dir, and --pretrained {shell_word(run_dir)} to start from its weights."
        )


def has_other_content(dataset: Dataset, checkpoint: Checkpoint) -> bool:
    then = checkpoint[CONTENT]
    if not then["digest"] or not len(dataset.content):
        return False
    rows = np.delete(np.arange(len(dataset.content)), then["without_rows"])
    return bool(f"{identities.of_rows(dataset.content, rows):016x}" != then["digest"])


def refusal_of_other_content(run_dir: Path) -> JobError:
    return JobError(
        f"The images have the names and labels that the run in {run_dir} began with, but the content of some has "
        "changed. Put them back; or use a new --run-dir; or, if you have only repaired images, resume with "
        "--accept-changed-data."
    )
