"""Flags of other trainers: Horovod's examples, timm's train.py, torchvision's reference script and Lightning's Trainer.

A few are accepted as other names for our settings. The rest are refused, with the flag to use instead.
"""

from hvdtrain.errors import UserError
from hvdtrain.runtime.text import shell_word

RENAMED = {"wd": "weight_decay", "test_batch_size": "val_batch_size", "log_interval": "log_steps", "from": "from_run"}
SWITCHES = {"no_cuda": ("device", "cpu"), "use_mixed_precision": ("precision", "fp16")}
SHORT_FLAGS = {
    "-b": "--global-batch-size N for the batch of all ranks together, or --batch-size N to limit one forward pass",
    "-j": "--num-workers N",
    "-c": "--config FILE",
}
# These take a value here, and none in timm.
SWITCHES_ELSEWHERE = {
    "pretrained": "Name the weights, such as timm/resnet50.a1_in1k. If you gave a shell variable, it is empty.",
}

_ADASUM = (
    "Adasum is left out: it steps the optimizer inside backward, so a step could not be dropped after running out "
    "of memory. For large batches use --config resnet50-lars.yaml or resnet50-goyal.yaml."
)
_SYNC_BATCH_NORM = (
    "Synchronised BatchNorm is left out: it communicates inside forward, so one rank running out of memory would "
    "hang the others. Use --batch-size 32 or more, or --freeze-backbone when you fine-tune."
)
_ELASTIC = (
    "Horovod's elastic mode is left out: it rolls back to a state held in memory, which breaks exact resume. "
    "Run the same command with the same --run-dir on any number of ranks instead."
)
_LAUNCHER = "The launcher starts the ranks: horovodrun -np N [-H HOSTS] [--gloo] python train.py ..."
# For each of our flags, the names that other trainers have for it. It takes the same value as they do.
_SAME_VALUE = {
    "--data-dir": ["data", "data_path", "data_root"],
    "--model": ["arch"],
    "--pretrained": ["weights", "initial_checkpoint", "pretrained_path"],
    "--dropout": ["drop"],
    "--image-size": ["img_size", "train_crop_size"],
    "--val-image-size": ["val_crop_size"],
    "--val-resize": ["val_resize_size"],
    "--interpolation": ["train_interpolation"],
    "--random-erasing": ["reprob", "random_erase"],
    "--repeats": ["aug_repeats", "ra_reps"],
    "--mixup": ["mixup_alpha"],
    "--cutmix": ["cutmix_alpha"],
    "--epochs": ["max_epochs", "num_epochs"],
    "--lr": ["learning_rate"],
    "--reference-batch-size": ["lr_base_size"],
    "--warmup-epochs": ["lr_warmup_epochs"],
    "--warmup-from": ["lr_warmup_decay"],
    "--final-lr": ["min_lr", "lr_min"],
    "--optimizer": ["opt", "optim"],
    "--label-smoothing": ["smoothing"],
    "--clip-grad-norm": ["clip_grad", "gradient_clip_val", "max_grad_norm"],
    "--ema-steps": ["model_ema_steps"],
    "--val-batch-size": ["validation_batch_size"],
    "--num-workers": ["workers"],
    "--run-dir": ["default_root_dir"],
    "--val-epochs": ["check_val_every_n_epoch", "val_interval"],
    "--checkpoint-steps": ["recovery_interval"],
    "--keep-checkpoints": ["checkpoint_hist"],
    "--log-steps": ["print_freq", "log_every_n_steps"],
}
# The answers that need more words, and the names that get each.
_ANSWERS = {
    "Use --precision bf16 or --precision fp16. On a GPU, mixed precision is already on by default.": [
        "amp",
        "amp_dtype",
        "amp_impl",
        "apex_amp",
        "native_amp",
        "fp16",
        "bf16",
        "mixed_precision",
    ],
    "Use --run-dir RUN, which resumes the run in that folder. To start from a weights file, use --pretrained.": [
        "resume",
        "resume_from_checkpoint",
        "ckpt_path",
        "start_epoch",
    ],
    "Use --global-batch-size for the samples in one optimizer step. Gradient accumulation is then automatic.": [
        "grad_accum_steps",
        "accumulate_grad_batches",
        "gradient_accumulation_steps",
    ],
    "Use `hvdtrain launch -np N` with the same flags, which starts N ranks, with one GPU each.": [
        "gpus",
        "devices",
        "num_nodes",
        "world_size",
        "nproc_per_node",
        "dist_url",
        "strategy",
    ],
    "Use --schedule with cosine, step, linear, quadratic, constant or wsd.": ["sched", "scheduler", "lr_scheduler"],
    "Use --schedule step with --lr-milestones, such as 30,60. Each milestone divides the learning rate by 10.": [
        "decay_epochs",
        "decay_milestones",
        "decay_rate",
        "lr_step_size",
        "lr_gamma",
    ],
    "Use --lr {value} with --reference-batch-size, which is 256 in timm.": ["lr_base"],
    "Use --warmup-from, which is a fraction of the peak learning rate.": ["warmup_lr"],
    "Use --warmup-epochs. The warm-up is always linear.": ["lr_warmup_method", "warmup_steps"],
    "Use --optimizer-options KEY=VALUE, such as eps=1e-6.": ["opt_eps", "opt_betas", "opt_kwargs"],
    "Use --model-options KEY=VALUE.": ["model_kwargs"],
    "Use --no-decay-on with nothing, norm or norm_and_bias.": ["norm_weight_decay", "bias_weight_decay"],
    "Use --ema-decay, which follows torchvision's definition, or --ema-half-life in steps.": [
        "model_ema",
        "model_ema_decay",
        "ema",
    ],
    "Use --rand-augment POLICY, --trivial-augment, --transform autoaugment or --transform augmix.": [
        "aa",
        "auto_augment",
        "ra_magnitude",
    ],
    "Use --transform color_jitter with --transform-options, such as brightness=0.4.": ["color_jitter"],
    "Use --no-random-crop and --no-flip, with a recipe that has no other augmentation.": ["no_aug"],
    "Use --flip or --no-flip. The probability of a horizontal flip is 0.5.": ["hflip"],
    "Use --crop-min-area for the smallest area of a random crop.": ["scale"],
    "Use --val-resize, which is the size of the validation crop divided by this fraction.": ["crop_pct"],
    "Use --image-size N, or --image-size H,W.": ["input_size"],
    "Use --repeats N for repeated augmentation.": ["ra_sampler"],
    "Use --test-views mirror for test-time augmentation.": ["tta"],
    "Use --loss bce.": ["bce_loss"],
    "Use --best-by with the name of a validation metric.": ["eval_metric", "monitor"],
    "Use --train-dir and --val-dir with the path of each split.": ["train_split", "val_split"],
    "Leave it out: the number of classes comes from the data.": ["num_classes"],
    "Use --device cuda or --device cpu.": ["accelerator"],
    "For the folder of a training run, use --run-dir {value}.": ["output", "output_dir"],
    "Use --compile.": ["torchcompile"],
    "Use --recompute-activations.": ["grad_checkpointing", "gradient_checkpointing"],
    "Use --deterministic.": ["use_deterministic_algorithms"],
    "Use --pin-memory, which is on by default.": ["pin_mem"],
    "Use --run-dir with the name of the run's folder.": ["experiment"],
    "Use --track wandb or --track mlflow. TensorBoard's files are always written.": ["log_wandb", "logger"],
    "Use --time-limit-minutes.": ["max_time"],
    "Use --max-steps N for a short trial, or --dry-run to check the input.": ["fast_dev_run", "limit_train_batches"],
    "Use --profile.": ["profiler"],
    "Use `hvdtrain evaluate RUN`.": ["test_only", "evaluate"],
}
REPLACED = {
    **{name: f"Use {ours} {{value}}." for ours, names in _SAME_VALUE.items() for name in names},
    **{name: answer for answer, names in _ANSWERS.items() for name in names},
    "base_lr": "Use --lr {value} --reference-batch-size B, where B is the old --batch-size (32 by default).",
    "batches_per_allreduce": (
        "Use --global-batch-size G, where G = {value} x the old --batch-size x ranks. Accumulation follows from it."
    ),
    "log_dir": "Use --run-dir {value}. TensorBoard's files go to its tensorboard/ folder.",
    "checkpoint_format": "Use --run-dir DIR. Checkpoints go to DIR/checkpoints, and the same command resumes.",
    "gradient_predivide_factor": "Leave it out: gradients are divided by the global batch before they are summed.",
    **dict.fromkeys(["num_proc", "hosts", "communication"], _LAUNCHER),
    **dict.fromkeys(["use_adasum", "adasum"], _ADASUM),
    **dict.fromkeys(["sync_bn", "syncbn", "sync_batchnorm", "sync_batch_norm"], _SYNC_BATCH_NORM),
    **dict.fromkeys(["elastic", "min_np", "max_np", "host_discovery_script", "batches_per_commit"], _ELASTIC),
}


def refuse_if_replaced(name: str, value: object, spelt: str) -> None:
    key = str(value).lower() if name == "sync" else name.removeprefix("trainer.")  # as LightningCLI writes it
    if key in REPLACED:
        raise UserError(f"{spelt} is not supported. {REPLACED[key].format(value=shell_word(value or 'X'))}")
