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
FRACTION = (0, 1)
# timm silently ignores any piece of a policy that it cannot read.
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
    task: TaskName = data(
        CLASSIFICATION,
        "What the model predicts for each image: one class (classification), any number of labels (multilabel), or "
        "numbers (regression).",
    )
    data_dir: Path | None = data(
        None,
        "The data set, in any supported format, such as a folder for each class, a CSV table, Parquet files or "
        "WebDataset shards. `hvdtrain inspect` shows how it is read.",
    )
    train_dir: Path | None = data(
        None,
        "The training split, as a folder, a tar file or a CSV table. Use it instead of --data-dir when the splits are "
        "in different places.",
    )
    val_dir: Path | None = data(None, "The validation split, as a folder, a tar file or a CSV table.")
    val_labels: Path | None = data(
        None,
        "A file of labels for a validation folder that has no class folders. It is needed only if the labels are not "
        "found beside the images.",
        needs=[FILES],
    )
    path_column: str | None = data(
        None,
        "The column of a table that holds the image paths. Give its heading, or its number, counted from 1.",
        needs=[FILES],
    )
    label_column: str | None = data(
        None,
        "The column of a table that holds the labels, or several columns as a,b,c. To take the labels from the image "
        "paths instead, give folder, top-folder or file-name.",
        needs=[FILES],
    )
    split_column: Literal["none"] | str | None = data(
        None,
        "The column of a table that says train, val or test for each row. Give none to ignore such a column.",
        needs=[FILES],
    )
    split_values: str | None = data(
        None,
        "The values in a table's split column that mean training, validation and test, such as 0,1,2. With 0+1,2, "
        "both 0 and 1 mean training.",
        needs=[FILES],
    )
    group_column: Literal["none"] | str | None = data(
        None,
        "The column of a table that names each image's group, such as a patient or a site. The hold-out and the folds "
        "keep each group on one side, which prevents leakage.",
        needs=[FILES],
    )
    extra_columns: str | None = data(
        None, "Further numeric columns of a table, as a,b, that are passed to your own loss.", needs=[LOSS_COLUMNS]
    )
    image_root: Path | None = data(None, "The folder that the image paths in a table are relative to.", needs=[FILES])
    drop_unlabelled: bool = data(
        False,
        "Leave out the images that have no label, such as those labelled with an empty cell, NA or -1.",
        needs=[FILES],
    )
    literal_labels: bool = data(
        False,
        "Treat every distinct label as a class, even if it looks like a measurement, a list of tags or a misspelling.",
        needs=[FILES],
    )
    allow_partial_data: bool = data(
        False,
        "Continue even if some of the data cannot be used, such as a missing shard, unsupported files or a fourth "
        "image channel.",
        needs=[FILES],
    )
    empty_means_absent: bool = data(
        False,
        "In a multi-label table, read an empty cell as 0 instead of as a missing label.",
        needs=[FILES, SEVERAL_LABELS],
    )
    accept_changed_data: bool = data(False, "Resume a run even if the content of some image files has changed.")
    val_holdout: float = data(
        0,
        "Hold out this fraction of the training split, or this number of images, for validation. With 0, a tenth is "
        "held out only if the run needs a validation split and has none.",
        COUNT,
    )
    folds: int | None = data(None, "The number of folds for k-fold cross-validation on the training split.", (2, 100))
    fold: int | None = data(
        None,
        "The cross-validation fold to validate on, counted from 1. By default, each fold gets a run of its own.",
        POSITIVE,
    )
    split_seed: int | Literal["seed"] = data(
        0,
        "The random seed that chooses the hold-out and the folds. Give the word seed to use the value of --seed.",
        (0, 2**32 - 1),
        needs=[DRAWN_SPLIT],
    )
    dataset: Literal["images", "mnist", "cifar10"] = data(
        "images",
        "The data set to find or download when you name no data folder. With images, you must name your own data.",
    )
    mnist_mirror: str | None = data(None, "Download MNIST from this URL. You can also set HVDTRAIN_MNIST_MIRROR.")
    cifar10_mirror: str | None = data(
        None, "Download CIFAR-10 from this URL. You can also set HVDTRAIN_CIFAR10_MIRROR."
    )
    offline: bool = data(False, "Never download data or weights. You can also set HVDTRAIN_OFFLINE=1.")
    max_skipped_share: float = data(0.02, "Stop if more than this fraction of the images cannot be read.", FRACTION)
    stage_dir: Path | None = data(
        None, "Copy the data to this folder, such as a fast local disk, once on each node before training."
    )
    synthetic: bool = data(False, "Train on random pixels instead of a data set, to measure speed.")

    model: str | None = network(
        None,
        "The architecture: a name from torchvision or timm, such as resnet50; mnist_cnn, mlp or airbench93; or your "
        "own, as package.module:factory.",
    )
    model_options: Options = network(Options(), "Keyword arguments for the function or class that builds the model.")
    pretrained: str | None = network(
        None,
        "The weights to fine-tune: a model on the Hugging Face Hub, a torchvision weights name, a weights file or a "
        "run folder.",
    )
    freeze_backbone: bool = network(False, "Freeze the pretrained backbone, and train only the head (a linear probe).")
    dropout: float | None = network(None, "The dropout probability. By default, the model keeps its own.", FRACTION)
    drop_path: float | None = network(
        None,
        "The stochastic depth (drop path) probability of the last block. By default, the model keeps its own.",
        (0, 0.99),
    )
    blur_pool: Literal["off", "convolutions", "all"] | None = network(
        None, "Add anti-aliasing (BlurPool) to strided convolutions. With all, add it to max-pooling layers too."
    )
    init: Literal["default", "he_fan_in", "mosaic"] = network(
        "default",
        "How the model's weights are initialised. With default, the model initialises them itself.",
        needs=[INITIAL_WEIGHTS],
    )
    head_std: float | None = network(
        None,
        "Initialise the weights of the model's head from a normal distribution with this standard deviation.",
        COUNT,
        needs=[INITIAL_WEIGHTS],
    )
    zero_gamma: bool = network(
        False,
        "Initialise the scale (gamma) of the last BatchNorm in each residual block to zero.",
        needs=[INITIAL_WEIGHTS],
    )

    image_size: int | Shape = images(
        224,
        "The size of a training image in pixels: one side of a square, or height and width. A pretrained model from "
        "the Hugging Face Hub brings its own default.",
        (1, 4096),
        needs=[IMAGES],
    )
    resize_mode: Literal["crop", "squash", "pad"] | None = images(
        None,
        "How an image is fitted to the image size: by cropping, by stretching (squash) or by padding. The default is "
        "crop, or the method of a model from the Hugging Face Hub.",
        needs=[IMAGES],
    )
    val_image_size: int | None = images(
        None,
        "The size of the centre crop for validation, in pixels. The default is --image-size.",
        (1, 4096),
        "image_size",
        needs=[IMAGES],
    )
    val_resize: int | None = images(
        None,
        "Resize the shorter side of a validation image to this many pixels before the centre crop. The default is "
        "256/224 of the crop, or the crop's size with --no-random-crop.",
        (1, 8192),
        "image_size",
        needs=[IMAGES],
    )
    start_image_size: int | None = images(
        None,
        "Use progressive resizing: training starts at this image size, and grows to --image-size.",
        (1, 4096),
        "image_size",
        needs=[IMAGES],
    )
    resize_epochs: Numbers = images(
        (),
        "The two epochs between which progressive resizing increases the image size, such as 11,13.",
        COUNT,
        "epochs",
        needs=[RESIZING],
    )
    resize_stride: int = images(
        32, "During progressive resizing, the image size is a multiple of this many pixels.", POSITIVE, needs=[RESIZING]
    )
    mean: Numbers | None = images(
        None,
        "The mean of each channel, for normalising images. The default is that of the pretrained model, or else of "
        "ImageNet.",
        needs=[IMAGES],
    )
    std: Numbers | None = images(
        None,
        "The standard deviation of each channel, for normalising images. The default is that of the pretrained model, "
        "or else of ImageNet.",
        (1e-6, None),
        needs=[IMAGES],
    )
    interpolation: Literal["bilinear", "bicubic"] | None = images(
        None,
        "The interpolation for resizing images. The default is bilinear, or the method of a model from the Hugging "
        "Face Hub.",
        needs=[IMAGES],
    )
    random_crop: bool = images(
        True, "Train on crops of random area and aspect ratio (RandomResizedCrop).", needs=[IMAGES]
    )
    crop_min_area: float = images(
        0.08,
        "The smallest fraction of an image's area that a random crop keeps.",
        (0.001, 1),
        needs=[IMAGES, RANDOM_CROP],
    )
    flip: bool = images(True, "Flip training images horizontally, with a probability of 0.5.", needs=[IMAGES])
    alternate_flip: bool = images(
        False,
        "Flip each training image horizontally in every second epoch, instead of at random.",
        needs=[IMAGES, FLIP],
    )
    shift: int = images(
        0,
        "Translate training images at random by up to this many pixels, with reflection padding.",
        (0, 4096),
        needs=[IMAGES],
    )
    trivial_augment: bool = images(False, "Augment training images with TrivialAugmentWide.", needs=[IMAGES])
    rand_augment: str | None = images(
        None,
        "Augment training images with RandAugment. Give a policy as timm writes it, such as rand-m7-mstd0.5-inc1.",
        needs=[IMAGES],
    )
    transform: ComponentName | None = images(
        None,
        "A further augmentation for training images: augmix, autoaugment, color_jitter, or your own, as "
        "package.module:factory.",
        needs=[JITTER_AMOUNT],
    )
    transform_options: Options = images(
        Options(), "Keyword arguments for the function or class that builds --transform."
    )
    random_erasing: float = images(
        0,
        "The probability of erasing a random rectangle from a training image (Random Erasing).",
        FRACTION,
        needs=[IMAGES],
    )
    repeats: int = images(
        1,
        "Use repeated augmentation: a global batch holds each of its images this many times, with different "
        "augmentations.",
        POSITIVE,
    )
    balanced_sampling: bool = images(
        False, "Sample every class equally often. This helps with imbalanced or long-tailed data.", needs=[CLASSES]
    )
    mixup: float = images(0, "The alpha of mixup. 0 turns mixup off.", COUNT)
    cutmix: float = images(0, "The alpha of CutMix. 0 turns CutMix off.", COUNT)
    test_views: Literal["one", "mirror", "mirror_shift"] = images(
        "one",
        "Test-time augmentation (TTA). With mirror, the logits of an image and its horizontal flip are averaged; "
        "mirror_shift adds four shifted views; one turns TTA off.",
    )

    epochs: int = recipe(
        90,
        "The number of epochs to train for. As a flag, it also scales the recipe's warm-up, milestones and "
        "progressive resizing.",
        POSITIVE,
    )
    schedule_epochs: int | None = recipe(
        None,
        "The length of the learning rate schedule in epochs. Later epochs keep the final learning rate. The default "
        "is --epochs.",
        POSITIVE,
    )
    global_batch_size: int = recipe(
        256,
        "The number of samples in one optimizer step, over all ranks (processes). Gradient accumulation is automatic.",
        POSITIVE,
    )
    max_batch_size: int | None = recipe(
        None,
        "The largest micro-batch size that --micro-batch-size auto may choose. Recipes set it to the size that their "
        "source used.",
        POSITIVE,
        needs=[AUTO_MICRO_BATCH],
    )
    lr: float = recipe(
        0.1,
        "The peak learning rate at --reference-batch-size. It is scaled linearly to --global-batch-size, unless you "
        "give --no-scale-lr.",
        COUNT,
    )
    reference_batch_size: int | None = recipe(
        None,
        "The global batch size that --lr is meant for. The default is the global_batch_size of the config file.",
        POSITIVE,
        needs=[SCALED_LR],
    )
    scale_lr: bool = recipe(
        True, "Multiply the learning rate by --global-batch-size / --reference-batch-size (the linear scaling rule)."
    )
    schedule: Literal["cosine", "step", "linear", "quadratic", "constant", "wsd"] = recipe(
        "cosine", "The learning rate schedule after the warm-up. wsd means warm-up, stable, decay."
    )
    decay_fraction: float = recipe(
        0.2,
        "The fraction of the run, at its end, over which the wsd schedule lowers the learning rate linearly.",
        (1e-6, 1),
        needs=[WSD_SCHEDULE],
    )
    warmup_epochs: float = recipe(0, "The number of epochs of linear learning rate warm-up.", COUNT, "epochs")
    warmup_from: float | Literal["reference"] = recipe(
        0,
        "The learning rate at the start of the warm-up, as a fraction of the peak. With reference, it is --lr before "
        "scaling.",
        FRACTION,
        needs=[WARMUP],
    )
    lr_milestones: Numbers = recipe(
        (),
        "The epochs at which the step schedule divides the learning rate by 10, such as 30,60,80.",
        COUNT,
        "epochs",
        needs=[STEP_SCHEDULE, EARLY_MILESTONE],
    )
    backbone_lr_scale: float = recipe(
        1,
        "Multiply the learning rate of the backbone, which is every layer except the head, by this factor.",
        COUNT,
        needs=[TRAINED_BACKBONE],
    )
    layer_decay: float = recipe(
        1,
        "Layer-wise learning rate decay: each layer's learning rate is this fraction of the next layer's. 1 turns it "
        "off.",
        FRACTION,
        needs=[TRAINED_BACKBONE],
    )
    final_lr: float = recipe(
        0,
        "The learning rate at the end of a cosine, linear, quadratic or wsd schedule.",
        COUNT,
        needs=[SMOOTH_SCHEDULE],
    )
    lr_by_epoch: bool = recipe(
        False, "Update the learning rate once in each epoch, instead of at every step.", needs=[CHANGING_LR]
    )
    optimizer: ComponentName = recipe(
        "sgd",
        "The optimizer: a name from torch.optim, such as sgd or adamw; lars, lamb, muon, sgdw or airbench; or your "
        "own, as package.module:factory.",
    )
    optimizer_options: Options = recipe(Options(), "Keyword arguments for the optimizer, such as eps=1e-6.")
    momentum: float = recipe(
        0.9,
        "The optimizer's momentum. For Adam and its variants, this is beta1.",
        (0, 0.99999),
        needs=[OPTIMIZER_ARGUMENT],
    )
    nesterov: bool = recipe(False, "Use Nesterov momentum with SGD.", needs=[OPTIMIZER_ARGUMENT, MOMENTUM])
    weight_decay: float = recipe(0, "The optimizer's weight decay.", COUNT)
    no_decay_on: Literal["nothing", "norm", "norm_and_bias"] = recipe(
        "norm",
        "The parameters to exclude from weight decay: nothing, those of normalisation layers, or those and all biases.",
        needs=[WEIGHT_DECAY],
    )
    only_torch_norms: bool = recipe(
        False,
        "Make --no-decay-on recognise only torch's own normalisation layers, and not custom ones or layer scales.",
        needs=[WEIGHT_DECAY],
    )
    loss: ComponentName = recipe(
        "cross_entropy",
        "The loss: cross_entropy or bce for classification; bce for multilabel; mse, mae or huber for regression; or "
        "your own, as package.module:factory. The default follows --task.",
    )
    loss_options: Options = recipe(Options(), "Keyword arguments for the function or class that builds the loss.")
    label_smoothing: float = recipe(
        0, "The amount of label smoothing in the loss. 0 turns it off.", FRACTION, needs=[LOSS_ARGUMENT]
    )
    clip_grad_norm: float | None = recipe(
        None, "Clip the gradients so that their total norm is at most this value.", (1e-12, None)
    )
    ema_decay: float | None = recipe(
        None,
        "Keep an exponential moving average (EMA) of the weights with this decay, and use it for validation and the "
        "final model. As in torchvision, the decay is adjusted for the batch size and the epochs.",
        FRACTION,
        needs=[AVERAGING],
    )
    ema_half_life: float | None = recipe(
        None,
        "Keep an exponential moving average (EMA) of the weights with a half-life of this many steps. Use it instead "
        "of --ema-decay.",
        (1e-6, None),
        needs=[AVERAGING],
    )
    ema_steps: int | Auto = recipe(
        "auto",
        "The number of steps between updates of the EMA of the weights. With auto, it is 32, or fewer in a short run.",
        POSITIVE,
        needs=[EMA, AVERAGING],
    )
    ema_max_lag: float | None = recipe(
        None,
        "Limit the averaging window of the EMA of the weights to this fraction of the run, so that the EMA keeps up "
        "in a short run.",
        (1e-6, 1),
        needs=[EMA],
    )
    metric: ComponentName | None = recipe(None, "A validation metric of your own, as package.module:function.")
    metric_options: Options = recipe(Options(), "Keyword arguments for the function that --metric names.")
    best_by: str = recipe(
        "val_top1",
        "The validation metric that chooses the weights in best.safetensors. Write min:NAME or max:NAME to say "
        "whether lower or higher is better. The default follows --task.",
    )
    patience: int | None = recipe(
        None,
        "Use early stopping: finish after this many validations in a row with no improvement in the --best-by metric.",
        POSITIVE,
    )
    seed: int = recipe(0, "The random seed for initialisation, data order, augmentation and dropout.", (0, 2**32 - 1))
    precision: Auto | Literal["fp32", "fp16", "bf16"] = recipe(
        "auto",
        "The floating-point precision. fp16 and bf16 use automatic mixed precision (AMP). With auto, a GPU uses bf16 "
        "if it can, or else fp16, and a CPU uses fp32.",
    )
    sync: Literal["allreduce", "gossip"] = recipe(
        "allreduce",
        "How the ranks synchronise. With allreduce, all ranks average their gradients at every step. With gossip, "
        "each averages its weights with a few others, which sends less but changes the results.",
    )
    gossip_period: int = recipe(
        2, "The number of steps between exchanges of weights with --sync gossip.", POSITIVE, needs=[GOSSIP]
    )
    fp16_allreduce: bool = recipe(
        False, "Compress gradients to fp16 for the allreduce, which halves their network traffic."
    )

    device: Auto | Literal["cpu", "cuda"] = machine(
        "auto", "The device to compute on. With auto, it is a GPU if there is one."
    )
    micro_batch_size: int | Auto = machine(
        "auto",
        "The number of samples that BatchNorm, dropout and mixup see together, so it can change the results. With "
        "auto, it is chosen to fit the recipe, the ranks and the memory.",
        POSITIVE,
    )
    batch_size: int | Auto = machine(
        "auto",
        "The most samples in one forward pass on one rank. Lower it to save memory; --global-batch-size stays the "
        "same. With auto, it is chosen to fit the memory.",
        POSITIVE,
    )
    val_batch_size: int | None = machine(
        None,
        "The number of samples in one forward pass on one rank during validation. The default is the same as in "
        "training.",
        POSITIVE,
    )
    memory_limit: Bytes | None = machine(
        None, "The most memory that one rank may use, such as 2GiB. On a GPU, this limits the GPU's memory.", POSITIVE
    )
    recompute_activations: bool = machine(
        False,
        "Use activation (gradient) checkpointing: save memory by running each block again in the backward pass. The "
        "results do not change.",
    )
    num_workers: int | Auto = machine(
        "auto",
        "The number of data loader processes for each rank. With 0, images are decoded on threads, which is what auto "
        "chooses on a CPU.",
        (0, 256),
    )
    pin_memory: bool = machine(
        True, "Put batches in pinned memory, for faster copies to the GPU. It has no effect on a CPU."
    )
    threads: int | Auto = machine(
        "auto",
        "The number of compute threads for each rank. With auto, OMP_NUM_THREADS is used if it is set.",
        (1, 1024),
    )
    channels_last: bool = machine(True, "Use the channels-last (NHWC) memory format for images and convolutions.")
    compile: bool = machine(
        False, "Compile the model with torch.compile. This starts compiler processes after MPI has started."
    )
    deterministic: bool = machine(
        False, "Make the results bit-identical on any number of ranks, also on GPUs. Training is slower."
    )
    interface: str | None = machine(
        None, "The network interface or subnet for all traffic between ranks. You can also set HVDTRAIN_INTERFACE."
    )
    host_allreduce: bool = machine(
        False, "Let GPU ranks sum their gradients through host memory if NCCL cannot be used. This is slower than NCCL."
    )
    require_infiniband: bool = machine(
        False, "Refuse to start if NCCL would use TCP between nodes, instead of InfiniBand."
    )

    run_dir: Path | None = run(
        None,
        "The folder for the run's checkpoints, weights and logs. If it already holds a run, that run is resumed. The "
        "default is a new folder under runs/.",
    )
    from_run: Path | None = run(
        None,
        "Start a new run as a branch of this run or checkpoint, with its weights and optimizer state. --from is the "
        "short form.",
    )
    max_steps: int | None = run(
        None, "Validate, save and exit after this optimizer step. The learning rate schedule does not change.", COUNT
    )
    val_epochs: int = run(1, "The number of epochs between validations. A run is also validated at its end.", POSITIVE)
    time_limit_minutes: float | None = run(
        None, "Save a checkpoint and exit with code 75 after this many minutes. The run can then be resumed.", COUNT
    )
    checkpoint_minutes: float = run(
        5, "The number of minutes between checkpoints. 0 turns timed checkpoints off.", COUNT
    )
    checkpoint_steps: int | None = run(
        None, "The number of steps between checkpoints, which are saved in addition to the timed ones.", COUNT
    )
    keep_checkpoints: int = run(3, "The number of recent checkpoints to keep, in addition to the best one.", (2, None))
    keep_every_epochs: int | None = run(
        None,
        "Keep a permanent checkpoint at this interval in epochs, so that you can branch from it with --from.",
        POSITIVE,
    )
    log_steps: int | None = run(
        None,
        "The number of steps between logs of the training metrics. By default, they are logged every 30 seconds, and "
        "at least 50 times in a run.",
        POSITIVE,
    )
    track: Literal["mlflow", "wandb"] | None = run(
        None, "Send the metrics to MLflow or Weights & Biases during training, from the node of rank 0."
    )
    progress: Auto | Literal["bar", "lines"] = run(
        "auto", "How progress is shown. With auto, a terminal gets a progress bar, and a file gets lines."
    )
    stall_timeout: float = run(600, "End the job if it makes no progress for this many seconds.", (1, None))
    start_timeout: float = run(
        120, "End the job if its ranks have not connected to each other after this many seconds.", (1, None)
    )
    profile: bool = run(False, "Profile a few steps, and write a torch trace and a Horovod timeline to the run folder.")
    accept_changed_code: bool = run(
        False, "Resume a run, or load its weights, even if the code of your own model or other components has changed."
    )
    dry_run: bool = run(
        False, "Check the input, print the settings and the learning rate schedule, and exit without training."
    )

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
                "ema_decay and ema_half_life both set the EMA's decay. Set one of them to none.",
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
COMPONENTS = ("model", "loss", "optimizer", "transform", "metric")  # each has its options in NAME_options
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
