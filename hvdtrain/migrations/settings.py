"""Stored settings, and the presets that a run began with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config.presets import PRESETS_FILE, Presets
from hvdtrain.config.schema import DEFAULTS, SETTINGS, Layer, checked
from hvdtrain.files import read_json
from hvdtrain.runtime.folder.run_folder import RunFolder

FIRST_PRESETS = Path(__file__).with_name("first_presets.json")
# Each setting that the first release lacked, with the value that does what runs did before it existed.
ADDED_SETTINGS: dict[str, Any] = {
    "task": "classification",
    "path_column": None,
    "label_column": None,
    "split_column": None,
    "split_values": None,
    "group_column": None,
    "extra_columns": None,
    "image_root": None,
    "drop_unlabelled": False,
    "empty_means_absent": False,
    "literal_labels": False,
    "allow_partial_data": False,
    "accept_changed_data": False,
    "folds": None,
    "fold": None,
    "split_seed": "seed",
    "cifar10_mirror": None,
    "model_options": {},
    "drop_path": None,
    "blur_pool": None,
    "resize_mode": None,
    "resize_stride": 32,
    "interpolation": None,
    "alternate_flip": False,
    "shift": 0,
    "rand_augment": None,
    "transform": None,
    "transform_options": {},
    "balanced_sampling": False,
    "test_views": "one",
    "decay_fraction": 0.2,
    "backbone_lr_scale": 1,
    "layer_decay": 1,
    "optimizer_options": {},
    "only_torch_norms": True,
    "loss": "cross_entropy",
    "loss_options": {},
    "ema_half_life": None,
    "ema_max_lag": None,
    "metric": None,
    "metric_options": {},
    "best_by": "val_top1",
    "patience": None,
    "micro_batch_size": "auto",
    "recompute_activations": False,
    "host_allreduce": False,
    "from_run": None,
    "val_epochs": 1,
    "keep_every_epochs": None,
    "track": None,
    "accept_changed_code": False,
}


class FirstPresets(Presets):
    """The first release recorded none in its runs, and read only the last --config."""

    def merge(self, layers: Sequence[Layer]) -> dict[str, Any]:
        return super().merge(layers[-1:])


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of today, with its type."""
    return DEFAULTS | _typed(ADDED_SETTINGS | dict(stored))


def completed_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting that the run's release lacked gets the value that does what the run did."""
    return {name: value for name, value in upgrade_settings(stored).items() if name in (*stored, *ADDED_SETTINGS)}


def completed_layer(layer: Layer) -> Layer:
    """The config.yaml of a run repeats it, also where a later release has added a setting with another default."""
    return replace(layer, written=completed_settings(layer.written)) if layer.is_of_run else layer


def missing_settings(stored: Mapping[str, Any]) -> list[str]:
    """Those that a config.yaml of any release has, and this one lacks."""
    return [name for name in SETTINGS if name not in (*stored, *ADDED_SETTINGS, "run_dir")]


def read_presets(run: RunFolder) -> Presets:
    recorded = read_json(run.path / PRESETS_FILE)
    kind = Presets if recorded else FirstPresets
    stored = recorded or read_json(FIRST_PRESETS)
    recipes = {name: _typed(settings) for name, settings in stored["recipes"].items()}
    return kind(upgrade_settings(stored["defaults"]), recipes)


def _typed(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: checked(SETTINGS[name], value) for name, value in stored.items() if name in SETTINGS}
