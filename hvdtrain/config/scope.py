"""The settings that `evaluate` and `export` use. They refuse the flags of all others."""

from collections.abc import Iterable

from hvdtrain.config.loading import flag
from hvdtrain.config.schema import SETTINGS
from hvdtrain.errors import UserError

_OF_WEIGHTS = {"model", "model_options", "blur_pool", "accept_changed_code", "offline", "threads"}
_OF_IMAGES = {"image_size", "val_image_size", "val_resize", "random_crop", "mean", "std", "interpolation", "test_views"}
_OF_IMAGES |= {"resize_mode"}
_OF_DATA = {name for name, setting in SETTINGS.items() if setting.metadata["group"] == "data"}
_OF_DATA -= {"folds", "fold", "split_seed"}  # the weights know what their run held out
OF_RANKS = {"device", "precision", "batch_size", "val_batch_size", "memory_limit", "num_workers", "pin_memory"}
OF_RANKS |= {"channels_last", "deterministic", "interface", "run_dir", "progress", "stall_timeout", "start_timeout"}
USED_BY = {
    "evaluate": _OF_WEIGHTS | _OF_IMAGES | _OF_DATA | OF_RANKS | {"metric", "metric_options"},
    "export": _OF_WEIGHTS | _OF_IMAGES,
    "load": _OF_WEIGHTS | _OF_IMAGES,
}


def refuse_unused(command: str, names: Iterable[str]) -> None:
    """For flags. A config file may be one that also trains."""
    if unused := [flag(name) for name in names if name not in USED_BY[command]]:
        raise UserError(f"{', '.join(unused)} would do nothing in `hvdtrain {command}`. Leave that out.")
