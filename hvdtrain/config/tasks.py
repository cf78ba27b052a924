"""The tasks, by the names that --task takes."""

from typing import Any, Final, Literal

TaskName = Literal["classification", "multilabel", "regression"]
CLASSIFICATION: Final = "classification"
MULTILABEL: Final = "multilabel"
REGRESSION: Final = "regression"
# What each task has in place of the defaults, which are those of classification.
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    CLASSIFICATION: {},
    MULTILABEL: {"loss": "bce", "best_by": "val_map"},
    REGRESSION: {"loss": "mse", "best_by": "val_mae"},
}
OUTPUT_WORDS = {
    CLASSIFICATION: ("class", "classes"),
    MULTILABEL: ("label", "labels"),
    REGRESSION: ("target", "targets"),
}


def count_outputs(task: str, count: int) -> str:
    return f"{count:,} {OUTPUT_WORDS[task][count != 1]}"
