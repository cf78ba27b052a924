"""From the times of a run's phases to that of the whole, and to what Slurm should be asked for."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.ranks.topology import Topology
from hvdtrain.tuning.timed_run import Saving

MARGIN = 1.25
EXTRA_MINUTES = 5  # a job is asked to stop two to three minutes before its end
LAUNCHER_BYTES = 2**29


def steps_by_side(schedule: Schedule) -> Counter[int]:
    """The side changes only between epochs, and not after the last of resize_epochs."""
    each = schedule.steps_per_epoch
    last = schedule.last_step
    config = schedule.config
    settled = min(last, math.ceil(config.resize_epochs[1]) * each) if config.start_image_size else 0
    steps = Counter({config.image_height: last - settled})
    for first in range(0, settled, each):
        steps[schedule.image_size(first)] += min(each, settled - first)
    return +steps


def whole_run(
    schedule: Schedule, starting: float, step: Mapping[int, float], validation: float, saving: Saving, on_gpu: bool
) -> dict[str, float]:
    """Seconds, by what they are spent on. `step` has those of one step at each side."""
    config = schedule.config
    training = sum(count * step[side] for side, count in steps_by_side(schedule).items())
    validations = max(1, math.ceil(schedule.last_step / (config.val_epochs * schedule.steps_per_epoch)))
    saves = validations + (schedule.last_step // config.checkpoint_steps if config.checkpoint_steps else 0)
    if config.checkpoint_minutes:  # any save restarts the timer
        saves += saves * int(training / saves / (60 * config.checkpoint_minutes))
    # Files are written behind training, which loses the cores that they take, and waits if it gets to the next save.
    held_up = max(0 if on_gpu else saving.behind_on_cpu, saving.behind - (training + validations * validation) / saves)
    return {
        "starting": starting,
        "training": training,
        "validating": validations * validation,
        "saving": saves * saving.blocking + (saves - 1) * held_up + saving.behind,
    }


def sbatch_options(topology: Topology, seconds: float, bytes_by_rank: list[int]) -> dict[str, Any]:
    """For an allocation like the one that was measured."""
    ranks = Counter(topology.hosts)
    memory = Counter[str]()
    for host, used in zip(topology.hosts, bytes_by_rank, strict=True):
        memory[host] += used
    gpus = Counter(host for host, _ in {(member.host, member.gpu) for member in topology.members if member.gpu})
    hours, minutes = divmod(math.ceil(MARGIN * seconds / 60) + EXTRA_MINUTES, 60)
    is_even = len(set(ranks.values())) == 1
    return {
        "nodes": len(ranks),
        **({} if is_even else {"ntasks": len(topology.members)}),
        "ntasks-per-node": max(ranks.values()),
        **({"gpus-per-node": max(gpus.values())} if gpus else {}),
        "cpus-per-task": topology.cores,
        "mem": f"{math.ceil((MARGIN * max(memory.values()) + LAUNCHER_BYTES) / 2**30)}G",
        "time": f"{hours}:{minutes:02d}:00",
    }
