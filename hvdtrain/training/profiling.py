"""--profile: a torch trace of a few steps, and then Horovod's timeline of a few more, since it slows the host."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path

import torch

from hvdtrain.data.loading.loader import Batch
from hvdtrain.files import before_writing
from hvdtrain.runtime.job import Job

WARMUP_STEPS = 3
PROFILED_STEPS = 5


def profiled(batches: Iterator[Batch], job: Job, folder: Path, steps: int) -> Generator[Batch, None, None]:
    """Passes the batches on, and records from one being taken until a later one is."""
    world = job.world

    def export(profiler: torch.profiler.profile) -> None:
        before_writing(folder)
        profiler.export_chrome_trace(str(folder / "torch-trace.json"))

    with ExitStack() as profiling:
        if world.is_root:
            before_writing(folder)
            folder.mkdir(exist_ok=True)
            profiling.callback(job.console.say, f"The profile is in {folder}; open its files at ui.perfetto.dev.")
        timed_steps = min(PROFILED_STEPS, steps // 2) if world.size > 1 else 0
        traced_steps = min(PROFILED_STEPS, steps - timed_steps)
        yield from islice(batches, min(WARMUP_STEPS, steps - timed_steps - traced_steps))
        with torch.profiler.profile(on_trace_ready=export) if world.is_root else nullcontext():
            yield from islice(batches, traced_steps)
        with world.timeline(folder / "horovod-timeline.json"):
            yield from islice(batches, timed_steps)
    yield from batches
