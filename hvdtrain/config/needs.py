"""What a setting may need in order to have an effect. schema.py gives each setting its needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Need:
    what: str  # ends the sentence "It needs ..."
    decided_by: tuple[str, ...] = ()  # the settings with which a later file or a flag may take it away
    is_met: Callable[[Any], object] | None = None  # by a Config; without one, training/idle_settings.py judges it


RANDOM_CROP = Need("--random-crop", ("random_crop",), lambda config: config.random_crop)
FLIP = Need("--flip", ("flip",), lambda config: config.flip)
RESIZING = Need("--start-image-size", ("start_image_size",), lambda config: config.start_image_size)
JITTER_AMOUNT = Need(
    "an amount, such as --transform-options brightness=0.4",
    (),
    lambda config: config.transform != "color_jitter" or config.transform_options,
)
AUTO_MICRO_BATCH = Need(
    "--micro-batch-size auto", ("micro_batch_size",), lambda config: config.micro_batch_size == "auto"
)
SCALED_LR = Need("--scale-lr", ("scale_lr",), lambda config: config.scale_lr)
WARMUP = Need("--warmup-epochs", ("warmup_epochs",), lambda config: config.warmup_epochs)
STEP_SCHEDULE = Need("--schedule step", ("schedule",), lambda config: config.schedule == "step")
EARLY_MILESTONE = Need(
    "a milestone before the last of the --epochs ends",
    ("epochs",),
    lambda config: min(config.lr_milestones) < config.epochs,
)
SMOOTH_SCHEDULE = Need(
    "--schedule cosine, linear, quadratic or wsd",
    ("schedule",),
    lambda config: config.schedule not in ("step", "constant"),
)
WSD_SCHEDULE = Need("--schedule wsd", ("schedule",), lambda config: config.schedule == "wsd")
CHANGING_LR = Need(
    "a learning rate that changes: --warmup-epochs, or another --schedule than constant",
    ("schedule", "warmup_epochs"),
    lambda config: config.warmup_epochs or config.schedule != "constant",
)
MOMENTUM = Need("a --momentum above 0", ("momentum",), lambda config: config.momentum)
EMA = Need("--ema-decay or --ema-half-life", ("ema_decay", "ema_half_life"), lambda config: config.averages_weights)
GOSSIP = Need("--sync gossip", ("sync",), lambda config: config.sync == "gossip")
CLASSES = Need(
    "classes or labels, which --task regression lacks", ("task",), lambda config: config.task != "regression"
)
SEVERAL_LABELS = Need("--task multilabel", ("task",), lambda config: config.task == "multilabel")

# These depend on the data, the model or the components. A data set from Python counts as a flag for data_dir.
FILES = Need("data in files, and this data set was given in Python", ("data_dir",))
IMAGES = Need("images that hvdtrain preprocesses, and this data set gives ready tensors", ("data_dir",))
INITIAL_WEIGHTS = Need("a model with such layers, whose weights do not come from --pretrained", ("model", "pretrained"))
TRAINED_BACKBONE = Need("a backbone that learns, without --freeze-backbone", ("freeze_backbone",))
WEIGHT_DECAY = Need("--weight-decay", ("weight_decay", "optimizer"))
OPTIMIZER_ARGUMENT = Need(
    "an optimizer that has such an argument, and no --optimizer-options that set it", ("optimizer", "optimizer_options")
)
LOSS_ARGUMENT = Need(
    "a loss that has such an argument, and no --loss-options that set it", ("loss", "loss_options", "task")
)
LOSS_COLUMNS = Need("a --loss of your own that has the argument `columns`", ("loss",))
DRAWN_SPLIT = Need("a hold-out or --folds, and this data has a split to validate on", ("data_dir", "val_dir"))
AVERAGING = Need(
    "an EMA that is more than a copy of the weights: raise --ema-decay or --ema-half-life, or lower --ema-steps"
)
