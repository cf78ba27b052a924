"""The card in a weights file or a checkpoint."""

import copy
from collections.abc import Mapping
from typing import Any

from hvdtrain.migrations.readings import BEFORE_IT_WAS_RECORDED

# Each field that the first release lacked, with the value that is true of files without it.
ADDED_FIELDS: dict[str, Any] = {
    "trained_images": "",
    "held_out_images": "",
    "held_out_rows": "",
    "trained_on_more": False,
    "interpolation": "bilinear",
    "average_step": None,
    "model_options": {},
    "test_views": "one",
    "squash": False,
    "blur_pool": "off",
    "tensor_shape": [],
    "reference_logits": [],
    "reference_gradients": [],
    "task": "classification",
    "target_mean": [],
    "target_std": [],
    "aspect": 1,
    "pad": False,
    "folds": 0,
    "fold": 0,
    "reading_version": BEFORE_IT_WAS_RECORDED,
}
LEAST_EMA_PROGRESS = 1 / 3


def upgrade_card(stored: Mapping[str, Any]) -> dict[str, Any]:
    derived = {"held_out_by": _held_out_by(stored), "split_seed": stored.get("seed", 0)}
    return copy.deepcopy(ADDED_FIELDS) | derived | dict(stored)


def warnings_about(average_step: int | None, step: int) -> list[str]:
    """The second release published an EMA however far it lagged."""
    if average_step is None or average_step >= LEAST_EMA_PROGRESS * step:
        return []
    return [
        f"WARNING: The weights are an EMA that has barely moved: at step {step}, it stands at about step "
        f"{average_step}. Take the latest weights, as CHECKPOINT#model."
    ]


def _held_out_by(stored: Mapping[str, Any]) -> str:
    """The first release drew its hold-out by position. The second listed the rows, and recorded no rule."""
    is_of_first_release = "interpolation" not in stored
    return "position" if is_of_first_release else "list"
