"""Where a rank's core goes in a ResNet-50 step, and what the safeguards add. python -m benchmarks.overhead

A difference of 2% between whole runs is lost in noise, so this times the phases themselves inside a real run.
"""

import sys
import tempfile
import threading
import time
from collections import defaultdict
from typing import Any

import psutil

from benchmarks.harness import execute, launcher
from hvdtrain.runtime.ranks.launcher import detect

STEPS = 30
SAVE_STEPS = 10
DEFAULT_SAVE_SECONDS = 300
RANKS = 2
EVERY_STEP = ("the vote", "merging BatchNorm's statistics", "logging")


def horovod_seconds() -> float:
    """Processor time of the threads that Python did not start. With one core a rank, torch starts none."""
    known = {each.native_id for each in threading.enumerate()}
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id not in known)


def observe(run_dir: str) -> None:
    import hvdtrain
    from hvdtrain.optim.scheduled import ScheduledOptimizer
    from hvdtrain.runtime.gradients import buffers
    from hvdtrain.runtime.gradients.backward import Backward
    from hvdtrain.runtime.gradients.merging import BufferMerge
    from hvdtrain.runtime.state import checkpointer
    from hvdtrain.runtime.supervision import votes
    from hvdtrain.tasks.classification.task import Classification
    from hvdtrain.training import reporter
    from hvdtrain.training.step import Trainer

    spent: defaultdict[str, list[float]] = defaultdict(list)

    def timed(owner: Any, name: str, label: str, clock: Any = time.perf_counter) -> None:
        work = getattr(owner, name)

        def wrapper(*arguments: Any, **options: Any) -> Any:
            began = clock()
            result = work(*arguments, **options)
            spent[label].append(clock() - began)
            return result

        setattr(owner, name, wrapper)

    def step_and_watch(self: Any, batch: Any, vote: Any, step: Any = Trainer.step) -> Any:
        ours = [each.ident or 0 for each in threading.enumerate() if each.name in ("watchdog", "lease")]
        spent["threads"].append(sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours))
        return step(self, batch, vote)

    Trainer.step = step_and_watch  # type: ignore[method-assign, assignment]
    timed(Trainer, "step", "step")
    timed(Trainer, "step", "Horovod's thread", horovod_seconds)
    timed(Classification, "forward", "forward and backward", time.thread_time)
    timed(Backward, "add", "forward and backward", time.thread_time)
    timed(ScheduledOptimizer, "step", "the update", time.thread_time)
    # Processor time, since the rest of these calls is waiting for the other rank, which the gradients need anyway.
    for owner, name in ((votes, "count"), (votes.Voter, "cast"), (buffers.StepStart, "remember")):
        timed(owner, name, "the vote", time.thread_time)
    for name in ("after_micro_batch", "send", "receive"):
        timed(BufferMerge, name, "merging BatchNorm's statistics", time.thread_time)
    for name in ("after_step", "log_training"):
        timed(reporter.Reporter, name, "logging", time.thread_time)
    timed(checkpointer.Checkpointer, "save", "snapshot")
    timed(checkpointer.Checkpointer, "_write", "writing", time.thread_time)
    sizes = {"image_size": 128, "batch_size": 8, "global_batch_size": 8 * RANKS, "threads": 1}
    steps = {"max_steps": STEPS, "log_steps": 1, "checkpoint_steps": SAVE_STEPS}
    hvdtrain.train(hvdtrain.load_config("resnet50.yaml", synthetic=True, run_dir=run_dir, **sizes, **steps))
    if detect().rank == 0:
        report(spent)


def report(spent: dict[str, list[float]]) -> None:
    total = sum(spent["step"])
    save = (sum(spent["snapshot"]) + sum(spent["writing"])) / len(spent["writing"])
    work = {name: sum(spent[name]) / total for name in ("forward and backward", "the update", "Horovod's thread")}
    safeguards = {name: sum(spent[name]) / total for name in EVERY_STEP}
    safeguards["watchdog and lease"] = (spent["threads"][-1] - spent["threads"][0]) / total
    safeguards[f"a checkpoint of {save:.2f} s every {DEFAULT_SAVE_SECONDS} s"] = save / DEFAULT_SAVE_SECONDS
    for name, fraction in (work | safeguards | {"the safeguards together": sum(safeguards.values())}).items():
        print(f"> {name}: {fraction:.2%} of a step of {total / STEPS:.2f} s")


def main() -> None:
    if len(sys.argv) > 1:
        return observe(sys.argv[1])
    with tempfile.TemporaryDirectory() as run:
        output = execute(
            [*launcher(RANKS), sys.executable, "-m", "benchmarks.overhead", run], THP_MEM_ALLOC_ENABLE="1"
        ).output
    print(*(line[2:] for line in output.splitlines() if line.startswith("> ")), sep="\n")


if __name__ == "__main__":
    main()
