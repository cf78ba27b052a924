"""Names from Horovod's example scripts: those that are pure renames, and what replaces the others."""

from hvdtrain.errors import UserError
from hvdtrain.runtime.text import shell_word

RENAMED = {"wd": "weight_decay", "test_batch_size": "val_batch_size", "log_interval": "log_steps", "from": "from_run"}
SWITCHES = {"no_cuda": ("device", "cpu"), "use_mixed_precision": ("precision", "fp16")}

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
REPLACED = {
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
    key = str(value).lower() if name == "sync" else name
    if key in REPLACED:
        raise UserError(f"{spelt} is not supported. {REPLACED[key].format(value=shell_word(value or 'X'))}")
