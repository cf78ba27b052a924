"""The results that `hvdtrain evaluate` keeps in a run: one for each split and each step of its weights."""

import time
from pathlib import Path
from typing import Any

from hvdtrain.files import read_json, write_json
from hvdtrain.runtime.folder.run_folder import RunFolder

FORMAT_VERSION = 1
VALIDATION = "validation"
TEST = "test"
SPLITS = (VALIDATION, TEST)


def split_of(facts: dict[str, Any]) -> str:
    """A hold-out and a fold are for validation."""
    return TEST if facts["val_split"] == TEST else VALIDATION


def file_of(run: RunFolder, facts: dict[str, Any]) -> Path:
    """Each image's outputs lie beside it, in an .npz."""
    return run.evaluations / f"{split_of(facts)}-step-{facts['step']}.json"


def keep(run: RunFolder, facts: dict[str, Any]) -> None:
    about = {"format_version": FORMAT_VERSION, "time": time.time(), "run_id": read_json(run.origin).get("id")}
    write_json(file_of(run, facts), about | facts)


def latest(run: RunFolder, split: str) -> dict[str, Any]:
    """Of the run's last or best weights, whichever were scored later. Empty where neither has been."""
    summary = read_json(run.summary)
    kept = (read(run, run.evaluations / f"{split}-step-{summary.get(name)}.json") for name in ("step", "best_step"))
    return max(filter(None, kept), key=lambda facts: facts["time"], default={})


def read(run: RunFolder, file: Path) -> dict[str, Any]:
    """Empty unless it is this run's. One that starts anew in the same folder gets another id."""
    facts = read_json(file)
    return facts if "time" in facts and facts.get("run_id") == read_json(run.origin).get("id") else {}
