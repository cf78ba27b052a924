"""A folder of runs that is evaluated as a whole."""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.errors import Status, UserError
from hvdtrain.files import read_json
from hvdtrain.runs.comparison import Compared
from hvdtrain.runs.finding import is_run, runs_under
from hvdtrain.runtime.folder.run_folder import RunFolder


def finished_runs_in(folder: Path) -> list[RunFolder]:
    """Empty where it is a run itself, or holds none. One that has not finished would bias the whole."""
    if not folder.is_dir() or is_run(folder) or RunFolder.holding(folder):
        return []
    runs = runs_under([folder])
    for run in runs:
        if read_json(run.summary).get("status") != Status.FINISHED:
            raise UserError(
                f"{run.path} has not finished. Wait for it or resume it, or name the other runs one by one."
            )
    return runs


def are_all_folds(runs: Sequence[RunFolder]) -> bool:
    """Of one cross-validation, with one seed."""
    compared = [Compared.read(run, {"status": Status.FINISHED, "elapsed_seconds": None}) for run in runs]
    folds = sorted(each.settings["fold"] or 0 for each in compared)
    are_alike = len({(each.experiment, each.settings["seed"]) for each in compared}) == 1
    return are_alike and folds == list(range(1, 1 + (compared[0].settings["folds"] or 0)))
