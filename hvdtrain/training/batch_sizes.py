"""Which batch sizes a model can train with. `minimum` is that of `smallest_micro_batch`: over 1 with BatchNorm."""

from hvdtrain.config import Config
from hvdtrain.errors import JobError
from hvdtrain.training.plan import Plan

SMALL_FOR_BATCH_NORM = 16


def least_unasked(config: Config, minimum: int) -> int:
    """Neither a lack of memory nor the number of ranks takes a micro-batch under it. A size that is given may."""
    is_capped_lower = config.max_batch_size and config.max_batch_size < SMALL_FOR_BATCH_NORM
    is_given = config.batch_size != "auto" or is_capped_lower
    return SMALL_FOR_BATCH_NORM if minimum > 1 and not is_given else 1


def check_batch_sizes(plan: Plan, ranks: int, minimum: int) -> None:
    global_batch_size = plan.schedule.global_batch_size
    if global_batch_size < ranks * minimum:
        raise JobError(
            f"A global batch of {global_batch_size} is too small for {ranks} ranks, which need at least {minimum} "
            "each. Raise --global-batch-size, or start fewer ranks."
        )
    config = plan.config
    largest = config.max_batch_size if config.batch_size == "auto" else config.batch_size
    if largest and largest < minimum:
        raise JobError("BatchNorm cannot train on one sample at a time. Use --batch-size 2 or more.")
    rank_batch_size = plan.schedule.largest_rank_batch(ranks)
    ranks_before = plan.checkpoint["world_size"] if plan.checkpoint else 1  # a run may go on as it began
    if ranks > ranks_before and rank_batch_size < least_unasked(config, minimum) <= global_batch_size:
        raise JobError(
            f"On {ranks} ranks, BatchNorm would see only {rank_batch_size} samples at a time, and accuracy would "
            f"suffer. Start fewer ranks, raise --global-batch-size, or accept that with --batch-size {rank_batch_size}."
        )
