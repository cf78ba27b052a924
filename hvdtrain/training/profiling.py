"""--profile: a torch trace and Horovod's timeline of a few steps, after the first have warmed up."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from hvdtrain.data.loader import Batch
from hvdtrain.training.job import Job

WARMUP_STEPS, PROFILED_STEPS = 3, 5


def profiled(batches: Iterator[Batch], job: Job, folder: Path, steps: int) -> Iterator[Batch]:
    """Passes the batches on, and records from one being taken until a later one is."""
    first = min(WARMUP_STEPS, max(0, steps - PROFILED_STEPS))
    with ExitStack() as recording:
        for number, batch in enumerate(batches):
            if number == first:
                _start(job, folder, recording)
            elif number == first + PROFILED_STEPS:
                recording.close()
            yield batch


def _start(job: Job, folder: Path, recording: ExitStack) -> None:
    world = job.world
    if world.is_root:
        folder.mkdir(exist_ok=True)
        profiler = torch.profiler.profile()
        recording.callback(job.console.say, f"The profile is in {folder}; open its files at ui.perfetto.dev.")
        recording.callback(profiler.export_chrome_trace, str(folder / "torch-trace.json"))
        recording.enter_context(profiler)
    if world.hvd:
        world.hvd.start_timeline(str(folder / "horovod-timeline.json"))
        recording.callback(world.hvd.stop_timeline)
