"""The settings. Each is a YAML key and a flag; `--help` is made from this file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, InitVar, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from hvdtrain.config.needs import (
    AUTO_MICRO_BATCH,
    AVERAGING,
    CHANGING_LR,
    CLASSES,
    DRAWN_SPLIT,
    EARLY_MILESTONE,
    EMA,
    FILES,
    FLIP,
    GOSSIP,
    IMAGES,
    INITIAL_WEIGHTS,
    JITTER_AMOUNT,
    LOSS_ARGUMENT,
    LOSS_COLUMNS,
    MOMENTUM,
    OPTIMIZER_ARGUMENT,
    RANDOM_CROP,
    RESIZING,
    SCALED_LR,
    SEVERAL_LABELS,
    SMOOTH_SCHEDULE,
    STEP_SCHEDULE,
    TRAINED_BACKBONE,
    WARMUP,
    WEIGHT_DECAY,
    WSD_SCHEDULE,
    Need,
)
from hvdtrain.config.options import Options
from hvdtrain.config.tasks import CLASSIFICATION, TASK_DEFAULTS, TaskName
from hvdtrain.config.values import Bytes, ComponentName, Shape, as_written, convert
from hvdtrain.errors import UserError
from hvdtrain.runtime.options import RuntimeOptions

Auto = Literal["auto"]
Numbers = tuple[float, ...]
Range = tuple[float, float | None]


def _group(name: str, recipe: bool) -> Any:
    """Makes the settings of one group. A run cannot be resumed with another value for a `recipe` setting.

    `within` is an inclusive range. A setting that `follows` another is scaled when a flag overrides that one.
    A new run refuses a setting that lacks one of its `needs`. docs/architecture.md says how to add a setting.
    """

    def setting(
        default: Any, help: str, within: Range | None = None, follows: str = "", needs: Sequence[Need] = ()
    ) -> Any:
        metadata = {"group": name, "recipe": recipe, "help": help, "within": within, "follows": follows, "needs": needs}
        return field(default=default, metadata=metadata)

    return setting


data = _group("data", recipe=False)
network = _group("model", recipe=True)
images = _group("images", recipe=True)
recipe = _group("recipe", recipe=True)
machine = _group("hardware", recipe=False)
run = _group("run", recipe=False)

POSITIVE = (1, None)
COUNT = (0, None)
SHARE = (0, 1)
# timm passes over a part that it cannot read.
RAND_AUGMENT = r"rand(-(m\d\d?|mmax\d\d?|mstd\d+(\.\d+)?|n[1-9]|p(0|0\.\d+|1|1\.0)|inc[01]|t(weights|3aw?)))*"


@dataclass(frozen=True)
class Layer:
    """One config file."""

    written: Mapping[str, Any]
    recipe: str = ""  # its name, if it is a shipped one
    is_of_run: bool = False  # a run wrote it
    file: Path | None = None
    unexpanded: Mapping[str, str] = field(default_factory=dict)  # the paths that name a variable, as they were typed


@dataclass(frozen=True)
class Origin:
    """What a Config was loaded from, which tells the user's choices from the release's."""

    written: Mapping[str, Any] = field(default_factory=dict)  # the layers, merged
    overrides: Mapping[str, Any] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Config:
    task: TaskName = data(CLASSIFICATION, "what to learn: one class, any number of labels, or numbers")
    data_dir: Path | None = data(None, "a data set's root, in any supported layout")
    train_dir: Path | None = data(None, "the training split: a folder, a tar or a CSV")
    val_dir: Path | None = data(None, "the validation split")
    val_labels: Path | None = data(
        None, "labels for a flat validation split, where they are not found beside it", needs=[FILES]
    )
    path_column: str | None = data(
        None, "a table's column of image paths: its heading, or its number from 1", needs=[FILES]
    )
    label_column: str | None = data(
        None,
        "its column of labels, or several as a,b,c; or, for any layout: folder, top-folder or file-name",
        needs=[FILES],
    )
    split_column: Literal["none"] | str | None = data(
        None, "its column that says train, val or test; or none", needs=[FILES]
    )
    split_values: str | None = data(
        None, "the values that mean train, val and test there, such as 0,1,2 or 0+1,2", needs=[FILES]
    )
    group_column: Literal["none"] | str | None = data(
        None, "its column of patients, sites or the like, which the hold-out and the folds keep whole", needs=[FILES]
    )
    extra_columns: str | None = data(None, "further columns of numbers for your own loss, as a,b", needs=[LOSS_COLUMNS])
    image_root: Path | None = data(None, "the folder that holds a table's images", needs=[FILES])
    drop_unlabelled: bool = data(False, "leave out images whose label is empty, NA, -1 or the like", needs=[FILES])
    literal_labels: bool = data(False, "take every distinct label for a class, whatever it looks like", needs=[FILES])
    allow_partial_data: bool = data(
        False, "go on although files, shards, bands or levels of the data would be lost", needs=[FILES]
    )
    empty_means_absent: bool = data(
        False,
        "in a multi-label table, read an empty cell as 0 and not as a missing label",
        needs=[FILES, SEVERAL_LABELS],
    )
    accept_changed_data: bool = data(False, "resume although images have changed under the same names")
    val_holdout: float = data(0, "validate on this share or count of the training split (0: 10%, if needed)", COUNT)
    folds: int | None = data(None, "cross-validate with this many folds of the training split", (2, 100))
    fold: int | None = data(None, "validate on this fold, from 1 (default: a run for each)", POSITIVE)
    split_seed: int | Literal["seed"] = data(
        0, "draws the hold-out and the folds; seed makes it follow --seed", (0, 2**32 - 1), needs=[DRAWN_SPLIT]
    )
    dataset: Literal["images", "mnist", "cifar10"] = data("images", "what to find or download when no folder is named")
    mnist_mirror: str | None = data(None, "download MNIST from this URL (or set HVDTRAIN_MNIST_MIRROR)")
    cifar10_mirror: str | None = data(None, "download CIFAR-10 from this URL (or set HVDTRAIN_CIFAR10_MIRROR)")
    offline: bool = data(False, "open no connection for data or weights (or set HVDTRAIN_OFFLINE=1)")
    max_skipped_share: float = data(0.02, "stop when more of the images than this are unreadable", SHARE)
    stage_dir: Path | None = data(None, "copy the data here first, once a node")
    synthetic: bool = data(False, "train on random pixels, without a data set")

    model: str | None = network(None, "mnist_cnn, mlp, airbench93, torchvision's, timm's, or package.module:factory")
    model_options: Options = network(Options(), "arguments for the model's factory")
    pretrained: str | None = network(None, "start from a hub name, a torchvision weights name, a file or a run")
    freeze_backbone: bool = network(False, "train the head alone")
    dropout: float | None = network(None, "dropout rate (default: the model's own)", SHARE)
    drop_path: float | None = network(None, "stochastic depth of the last block (default: the model's own)", (0, 0.99))
    blur_pool: Literal["off", "convolutions", "all"] | None = network(None, "blur before strides; all: max-pools too")
    init: Literal["default", "he_fan_in", "mosaic"] = network(
        "default", "how the weights are initialised", needs=[INITIAL_WEIGHTS]
    )
    head_std: float | None = network(
        None, "draw the head's weights from a normal with this deviation", COUNT, needs=[INITIAL_WEIGHTS]
    )
    zero_gamma: bool = network(False, "start each residual block's last BatchNorm at zero", needs=[INITIAL_WEIGHTS])

    image_size: int | Shape = images(
        224, "side of a training image, or its height and width; Hub models bring their own", (1, 4096), needs=[IMAGES]
    )
    resize_mode: Literal["crop", "squash", "pad"] | None = images(
        None, "how an image is made to fit (default: crop, or a Hub model's own way)", needs=[IMAGES]
    )
    val_image_size: int | None = images(None, "side of the validation crop", (1, 4096), "image_size", needs=[IMAGES])
    val_resize: int | None = images(None, "shorter side before that crop", (1, 8192), "image_size", needs=[IMAGES])
    start_image_size: int | None = images(
        None, "progressive resizing starts at this side", (1, 4096), "image_size", needs=[IMAGES]
    )
    resize_epochs: Numbers = images(
        (), "the two epochs between which the side grows", COUNT, "epochs", needs=[RESIZING]
    )
    resize_stride: int = images(32, "on the way, the side is a multiple of this", POSITIVE, needs=[RESIZING])
    mean: Numbers | None = images(
        None, "channel means (default: the pretrained model's, or ImageNet's)", needs=[IMAGES]
    )
    std: Numbers | None = images(None, "channel deviations", (1e-6, None), needs=[IMAGES])
    interpolation: Literal["bilinear", "bicubic"] | None = images(
        None, "default: a Hub model's own, or bilinear", needs=[IMAGES]
    )
    random_crop: bool = images(True, "train on crops of random area and aspect", needs=[IMAGES])
    crop_min_area: float = images(
        0.08, "the smallest share of the image in such a crop", (0.001, 1), needs=[IMAGES, RANDOM_CROP]
    )
    flip: bool = images(True, "mirror half of the training images", needs=[IMAGES])
    alternate_flip: bool = images(
        False, "mirror each image in every other epoch, and not by chance", needs=[IMAGES, FLIP]
    )
    shift: int = images(
        0, "move training images by up to so many pixels, reflecting their edges", (0, 4096), needs=[IMAGES]
    )
    trivial_augment: bool = images(False, "TrivialAugmentWide", needs=[IMAGES])
    rand_augment: str | None = images(
        None, "RandAugment, by timm's policy, such as rand-m7-mstd0.5-inc1", needs=[IMAGES]
    )
    transform: ComponentName | None = images(
        None, "augmix, autoaugment, color_jitter or package.module:factory", needs=[JITTER_AMOUNT]
    )
    transform_options: Options = images(Options(), "arguments for the transform's factory")
    random_erasing: float = images(0, "chance of erasing a rectangle", SHARE, needs=[IMAGES])
    repeats: int = images(1, "repeated augmentation: copies of an image in a step", POSITIVE)
    balanced_sampling: bool = images(False, "train on every class equally often, for long tails", needs=[CLASSES])
    mixup: float = images(0, "mixup's alpha", COUNT)
    cutmix: float = images(0, "CutMix's alpha", COUNT)
    test_views: Literal["one", "mirror", "mirror_shift"] = images("one", "test on the mean score of 1, 2 or 6 views")

    epochs: int = recipe(90, "passes over the data; warm-up and milestones scale with this flag", POSITIVE)
    schedule_epochs: int | None = recipe(None, "epochs past these keep the final rate", POSITIVE)
    global_batch_size: int = recipe(256, "samples in one step, over all ranks", POSITIVE)
    max_batch_size: int | None = recipe(
        None, "the recipe's micro-batch size, which auto may only lower", POSITIVE, needs=[AUTO_MICRO_BATCH]
    )
    lr: float = recipe(0.1, "learning rate at reference_batch_size", COUNT)
    reference_batch_size: int | None = recipe(
        None, "default: the file's global_batch_size", POSITIVE, needs=[SCALED_LR]
    )
    scale_lr: bool = recipe(True, "scale the rate linearly with the global batch")
    schedule: Literal["cosine", "step", "linear", "quadratic", "constant", "wsd"] = recipe(
        "cosine", "how the learning rate decays; wsd is warm-up, stable, decay"
    )
    decay_fraction: float = recipe(
        0.2, "wsd decays linearly over this last fraction of the run", (1e-6, 1), needs=[WSD_SCHEDULE]
    )
    warmup_epochs: float = recipe(0, "epochs of linear warm-up", COUNT, "epochs")
    warmup_from: float | Literal["reference"] = recipe(
        0, "a share of the peak, or the unscaled lr", SHARE, needs=[WARMUP]
    )
    lr_milestones: Numbers = recipe(
        (), "epochs at which the step schedule divides by 10", COUNT, "epochs", needs=[STEP_SCHEDULE, EARLY_MILESTONE]
    )
    backbone_lr_scale: float = recipe(
        1, "all but the head learns at this share of the rate", COUNT, needs=[TRAINED_BACKBONE]
    )
    layer_decay: float = recipe(
        1, "each layer learns at this share of the rate of the one above it", SHARE, needs=[TRAINED_BACKBONE]
    )
    final_lr: float = recipe(0, "where cosine, linear, quadratic and wsd end", COUNT, needs=[SMOOTH_SCHEDULE])
    lr_by_epoch: bool = recipe(False, "change the rate once an epoch, not every step", needs=[CHANGING_LR])
    optimizer: ComponentName = recipe("sgd", "lars, lamb, muon, sgdw, airbench, torch's, or package.module:factory")
    optimizer_options: Options = recipe(Options(), "arguments for the optimizer's factory")
    momentum: float = recipe(0.9, "momentum, or Adam's first beta", (0, 0.99999), needs=[OPTIMIZER_ARGUMENT])
    nesterov: bool = recipe(False, "Nesterov momentum, for sgd", needs=[OPTIMIZER_ARGUMENT, MOMENTUM])
    weight_decay: float = recipe(0, "weight decay", COUNT)
    no_decay_on: Literal["nothing", "norm", "norm_and_bias"] = recipe(
        "norm", "what weight decay spares", needs=[WEIGHT_DECAY]
    )
    only_torch_norms: bool = recipe(
        False, "spare no other norm layers than torch's, and no layer scales", needs=[WEIGHT_DECAY]
    )
    loss: ComponentName = recipe(
        "cross_entropy", "or bce; for multilabel, bce; for regression, mse, mae or huber; or module:factory"
    )
    loss_options: Options = recipe(Options(), "arguments for the loss's factory")
    label_smoothing: float = recipe(0, "label smoothing", SHARE, needs=[LOSS_ARGUMENT])
    clip_grad_norm: float | None = recipe(None, "clip the whole gradient to this norm", (1e-12, None))
    ema_decay: float | None = recipe(
        None, "validate and publish an EMA of the weights, as torchvision does", SHARE, needs=[AVERAGING]
    )
    ema_half_life: float | None = recipe(
        None, "or one that forgets half of itself in so many steps", (1e-6, None), needs=[AVERAGING]
    )
    ema_steps: int | Auto = recipe(
        "auto", "steps between EMA updates; auto: 32, or fewer", POSITIVE, needs=[EMA, AVERAGING]
    )
    ema_max_lag: float | None = recipe(
        None, "shorten the EMA's memory to this fraction of the run", (1e-6, 1), needs=[EMA]
    )
    metric: ComponentName | None = recipe(None, "a validation metric of your own, as package.module:function")
    metric_options: Options = recipe(Options(), "further arguments for that function")
    best_by: str = recipe("val_top1", "the validation metric that chooses best.safetensors; min: or max: may lead")
    patience: int | None = recipe(None, "finish after this many validations without a better one", POSITIVE)
    seed: int = recipe(0, "seeds weights, order, augmentation and dropout", (0, 2**32 - 1))
    precision: Auto | Literal["fp32", "fp16", "bf16"] = recipe("auto", "auto: bf16 or fp16 on a GPU, else fp32")
    sync: Literal["allreduce", "gossip"] = recipe("allreduce", "how ranks combine their work")
    gossip_period: int = recipe(2, "steps between gossip exchanges", POSITIVE, needs=[GOSSIP])
    fp16_allreduce: bool = recipe(False, "send gradients as fp16")

    device: Auto | Literal["cpu", "cuda"] = machine("auto", "auto: a GPU where there is one")
    micro_batch_size: int | Auto = machine("auto", "samples that BatchNorm, dropout and mixing see together", POSITIVE)
    batch_size: int | Auto = machine("auto", "the most samples in one forward call", POSITIVE)
    val_batch_size: int | None = machine(None, "the same for validation (default: batch_size)", POSITIVE)
    memory_limit: Bytes | None = machine(None, "the budget of one rank, such as 2GiB", POSITIVE)
    recompute_activations: bool = machine(False, "save memory by running each block again in backward; same result")
    num_workers: int | Auto = machine("auto", "loader processes; 0, as auto on a CPU, decodes on threads", (0, 256))
    pin_memory: bool = machine(True, "page-lock batches; has effect only with CUDA")
    threads: int | Auto = machine("auto", "compute threads of a rank; auto obeys OMP_NUM_THREADS", (1, 1024))
    channels_last: bool = machine(True, "keep images and convolutions in NHWC")
    compile: bool = machine(False, "use torch.compile, which starts compilers after MPI has started")
    deterministic: bool = machine(False, "the same bits on any number of ranks, and on GPUs too; slower")
    interface: str | None = machine(None, "network interface or subnet for all traffic (or set HVDTRAIN_INTERFACE)")
    host_allreduce: bool = machine(False, "let GPU ranks sum through host memory where NCCL cannot be used; slower")
    require_infiniband: bool = machine(False, "refuse to start if NCCL uses TCP between nodes")

    run_dir: Path | None = run(None, "the run's folder; this flag alone resumes it (default: new, under runs/)")
    from_run: Path | None = run(None, "or --from: branch from this run, or from one of its checkpoints")
    max_steps: int | None = run(None, "validate, save and exit after this step", COUNT)
    val_epochs: int = run(1, "validate every so many epochs, and at the end", POSITIVE)
    time_limit_minutes: float | None = run(None, "save and exit 75 after this long", COUNT)
    checkpoint_minutes: float = run(5, "save this often; 0 turns the timer off", COUNT)
    checkpoint_steps: int | None = run(None, "also save every so many steps", COUNT)
    keep_checkpoints: int = run(3, "keep this many of the latest, besides the best", (2, None))
    keep_every_epochs: int | None = run(None, "also keep a checkpoint every so many epochs, to branch from", POSITIVE)
    log_steps: int | None = run(
        None, "log every so many steps (default: every 30 s, and 50 times a run or more)", POSITIVE
    )
    track: Literal["mlflow", "wandb"] | None = run(None, "keep this tracker up with the run, from rank 0's node")
    progress: Auto | Literal["bar", "lines"] = run("auto", "auto: a bar on a terminal, lines in a file")
    stall_timeout: float = run(600, "end the job after this many seconds without progress", (1, None))
    start_timeout: float = run(120, "end the job if its ranks have not connected after this many seconds", (1, None))
    profile: bool = run(False, "write a torch trace and Horovod's timeline for a few steps")
    accept_changed_code: bool = run(False, "resume, or use weights, although your own code has changed")
    dry_run: bool = run(False, "print the resolved plan, and do not train")

    loaded_from: InitVar[Origin] = Origin()  # not a setting, yet dataclasses.replace hands it on

    def __post_init__(self, loaded_from: Origin) -> None:
        object.__setattr__(self, "loaded_from", loaded_from)
        for setting in fields(self):
            try:
                object.__setattr__(self, setting.name, checked(setting, getattr(self, setting.name)))
            except ValueError as error:
                raise UserError(f"{setting.name} {error}") from None
        for name, value in self.implied.items():
            if getattr(self, name) == DEFAULTS[name] and name not in loaded_from.overrides:
                object.__setattr__(self, name, value)
        for broken, message in self._conflicts():
            if broken:
                raise UserError(message)

    def _conflicts(self) -> list[tuple[object, str]]:
        means = len(self.mean or ())
        deviations = len(self.std or ())
        return [
            (
                self.warmup_epochs > self.epochs,
                f"warmup_epochs ({self.warmup_epochs:g}) is more than epochs ({self.epochs}). Shorten the warm-up.",
            ),
            (self.schedule == "step" and not self.lr_milestones, "schedule: step needs lr_milestones, such as 30,60."),
            (
                self.start_image_size and (len(self.resize_epochs) != 2 or self.start_image_size > self.image_height),
                "start_image_size must be at most image_size, and needs two resize_epochs, such as 11,13.",
            ),
            (means != deviations or means not in (0, 1, 3), "mean and std need one value each, or three each."),
            (self.val_side[1] < self.val_side[0], "val_resize must be at least the size of the validation crop."),
            (
                self.rand_augment and not re.fullmatch(RAND_AUGMENT, self.rand_augment),
                f"rand_augment must be a policy such as rand-m7-mstd0.5-inc1, not {self.rand_augment!r}. After rand "
                "may come -mN, -mstdX, -mmaxN, -nN (to 9), -pX (to 1), -inc1, and -tweights, -t3a or -t3aw.",
            ),
            (
                self.ema_decay is not None and self.ema_half_life,
                "ema_decay and ema_half_life both set the EMA's pace. Set one of them to none.",
            ),
            (
                self.recompute_activations and self.compile,
                "--recompute-activations runs the model without compiling it. Choose that or --compile.",
            ),
            (self.data_dir and self.train_dir, "Give either --data-dir or --train-dir, not both."),
            (self.val_dir and self.val_holdout, "Give either --val-dir or --val-holdout, not both."),
            (self.fold and self.fold > (self.folds or 0), f"--fold {self.fold} needs --folds {self.fold} or more."),
            (
                self.folds and (self.val_dir or self.val_holdout),
                "--folds takes the place of --val-dir and --val-holdout.",
            ),
            (self.folds and self.synthetic, "--synthetic has no images to make folds of. Leave out --folds."),
            (self.synthetic and self.task != CLASSIFICATION, "--synthetic has only classes. Leave out --task."),
            (
                self.keeps_whole_image and (self.random_crop or self.val_side[1] > self.val_side[0]),
                f"--resize-mode {self.resize_mode} keeps the whole image. Leave out --random-crop and --val-resize.",
            ),
            (self.freeze_backbone and not self.pretrained, "freeze_backbone needs --pretrained weights to freeze."),
            (
                self.sync == "gossip" and self.fp16_allreduce,
                "--fp16-allreduce shrinks gradients, and gossip sends none. Choose one of the two.",
            ),
        ]

    @property
    def origin(self) -> Origin:
        return vars(self)["loaded_from"]

    @property
    def runtime(self) -> RuntimeOptions:
        return RuntimeOptions(**{option.name: getattr(self, option.name) for option in fields(RuntimeOptions)})

    @property
    def implied(self) -> dict[str, Any]:
        """What other settings put in place of these settings' defaults."""
        return TASK_DEFAULTS[self.task] | ({"random_crop": False} if self.keeps_whole_image else {})

    @property
    def keeps_whole_image(self) -> bool:
        return self.resize_mode in ("squash", "pad")

    @property
    def image_shape(self) -> Shape:
        return self.image_size if isinstance(self.image_size, tuple) else (self.image_size, self.image_size)

    @property
    def image_height(self) -> int:
        """The other sides that settings name are heights too, and the widths keep their proportion."""
        return self.image_shape[0]

    @property
    def aspect(self) -> float:
        return self.image_shape[1] / self.image_height

    @property
    def seed_of_split(self) -> int:
        return self.seed if self.split_seed == "seed" else self.split_seed

    @property
    def val_side(self) -> tuple[int, int]:
        """The validation crop, and the shorter side that it is cut from."""
        crop = self.val_image_size or self.image_height
        return crop, self.val_resize or (round(crop * 256 / 224) if self.random_crop else crop)

    @property
    def asked_threads(self) -> int | None:
        """By the setting, or else by OMP_NUM_THREADS. The bits of a deterministic run must not depend on a variable."""
        if self.threads != "auto":
            return self.threads
        outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if self.deterministic or not outermost.isdecimal():  # OpenMP itself warns of what is no number
            return None
        return int(outermost) or None

    @property
    def averages_weights(self) -> bool:
        return self.ema_decay is not None or self.ema_half_life is not None

    @property
    def leaves_size_to_weights(self) -> bool:
        """Whether pretrained weights may choose image_size."""
        said = "image_size" in {**self.origin.written, **self.origin.overrides}
        sizes = (self.image_size, self.val_image_size, self.val_resize, self.start_image_size)
        return bool(self.pretrained) and not said and sizes == (DEFAULTS["image_size"], None, None, None)

    def as_dict(self) -> dict[str, Any]:
        """Plain types only, as YAML and checkpoints hold them."""
        return {name: as_written(getattr(self, name)) for name in SETTINGS}


SETTINGS: dict[str, Field[Any]] = {setting.name: setting for setting in fields(Config)}
DEFAULTS: dict[str, Any] = {name: setting.default for name, setting in SETTINGS.items()}
COMPONENTS = ("model", "loss", "optimizer", "transform", "metric")  # each has its options in PART_options
DATA_PATHS = ("data_dir", "train_dir", "val_dir", "val_labels", "image_root")
DATA_READING = (
    *("task", "path_column", "label_column", "split_column", "split_values", "group_column", "extra_columns"),
    *("drop_unlabelled", "empty_means_absent", "literal_labels", "allow_partial_data"),
)
RECIPE = [name for name, setting in SETTINGS.items() if setting.metadata["recipe"]]
RECIPE += ["task", "group_column", "val_holdout", "folds", "fold", "split_seed"]


def checked(setting: Field[Any], typed: Any) -> Any:
    value = convert(typed, setting.type)
    if within := setting.metadata["within"]:
        low, high = within
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float) and (number < low or (high is not None and number > high)):
                bounds = f"at least {low}" if high is None else f"between {low} and {high}"
                raise ValueError(f"must be {bounds}, not {typed}.")
    return value
