"""Times the parts of a run under one choice of settings, with the run's own learner, loader and validator."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Batch
from hvdtrain.data.loading.plan import StepPlan, take
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import unwritable_run_dir
from hvdtrain.evaluation.scoring import Scorer
from hvdtrain.evaluation.validation import Validator
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime import devices
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.micro_batches import note_out_of_memory, smaller
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.state.checkpointer import Checkpointer
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.training.learner_setup import fetch_start, make_learner, new_card
from hvdtrain.training.state import RunState
from hvdtrain.training.supplied import Supplied

FIRST_SAMPLES = 8  # for each rank
WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Saving:
    blocking: float  # seconds for which training stands still
    behind: float  # for which the files are then written
    behind_on_cpu: float


class TimedRun:
    """Every rank makes the same calls, and gets the same times. Those of a step are for the whole global batch."""

    def __init__(self, job: Job, config: Config, dataset: Dataset, steps: Iterator[int], samples: int = 0) -> None:
        """`steps` number the batches, so that no rehearsal reads what another has left in the page cache."""
        has_forkserver = job.has_forkserver and config.runtime.wants_workers
        self.job = replace(job, cleanup=ExitStack(), has_forkserver=has_forkserver)
        job.cleanup.push(self.job.cleanup)
        self.dataset = dataset
        self.state = RunState()
        schedule = Schedule(config, len(dataset.train_rows))
        self.samples = samples or schedule.global_batch_size  # in a timed step
        self._steps = steps
        self._done = 0
        with job.heartbeat.doing("building the model"):
            start = fetch_start(job, config, Supplied())
            card = new_card(job, config, dataset, start, Supplied())
            self.learner, self.loader = make_learner(self.job, schedule, dataset, self.state, card, start, Supplied())
        self.schedule = self.learner.schedule  # pretrained weights may have chosen the image size

    def close(self) -> None:
        self.job.cleanup.close()
        del self.learner, self.loader

    def shorten_steps(self, seconds: float, side: int) -> float:
        """Where a step would take far longer, a part of it stands for all. Returns what a first step costs extra."""
        ranks = self.job.world.size
        whole = self.schedule.global_batch_size
        extra = 0.0
        wanted = min(whole, FIRST_SAMPLES * ranks)
        while True:
            self.samples = wanted
            with closing(self._batches(side)) as batches:
                first, second = (self._time(lambda: self._step(next(batches))) for _ in range(2))
            extra = max(extra, first - second)
            fitting = int(self.samples * seconds / second)
            in_a_pass = self.state.batch_size * ranks
            wanted = whole if whole <= 2 * fitting else fitting - (fitting % in_a_pass if fitting > in_a_pass else 0)
            if self.samples == whole or wanted < min(whole, 1.5 * self.samples):
                return extra

    def loader_alone(self, seconds: float, side: int) -> float:
        with closing(self._batches(side)) as batches:

            def load(is_over: Callable[[], Votes]) -> Votes:
                next(batches)
                return votes.count(self.job.world, is_over(), name="loader.votes").votes

            return self._repeat(load, seconds)

    def step_alone(self, seconds: float, side: int) -> tuple[float, float]:
        """Its seconds, and the share of them in which ranks wait for each other."""
        with closing(self._batches(side)) as batches:
            batch = next(batches)
        spent = self.job.heartbeat.seconds
        began = time.monotonic()
        waited = spent[Phase.WAITING]
        step_seconds = self._repeat(lambda is_over: self._step(batch, is_over), seconds)
        share = torch.tensor([(spent[Phase.WAITING] - waited) / (time.monotonic() - began)])
        return step_seconds, float(self.job.world.sum(share, "waiting")) / self.job.world.size

    def both(self, seconds: float, side: int) -> float:
        with closing(self._batches(side)) as batches:
            return self._repeat(lambda is_over: self._step(next(batches), is_over), seconds)

    def validation(self, seconds: float) -> float:
        """Of the whole split, from as much of it as there is time for."""
        config = self.schedule.config
        learner = self.learner
        rows = self.dataset.val_rows
        scorer = Scorer(self.job, config, learner.card, self.loader, config.val_batch_size or self.state.batch_size)

        model = learner.for_validation(self.state.step)

        def validate(count: int) -> float:
            spread = take(rows, np.linspace(0, len(rows) - 1, count, dtype=int))
            validator = Validator(scorer, spread, SkippedImages(self.job, [], self.dataset, 1))
            return self._time(lambda: validator.run(model, Votes))

        count = min(len(rows), self.samples)
        validate(count)  # the first has kernels to choose
        while (took := validate(count)) < seconds / 3 and count < len(rows):
            count = min(len(rows), int(count * seconds / took))
        learner.resume_training()
        return took * len(rows) / count

    def saving(self, place: Path) -> Saving:
        """Into a hidden folder in `place`, which is removed."""
        world = self.job.world
        run = RunFolder(world.on_root(lambda: _scratch_run(place), "scratch"))
        try:
            checkpointer = Checkpointer(self.job, run.attempt(1), self.learner, {}, self.state.step)
            blocking = self._time(lambda: checkpointer.save(self.state))
            cpu_before = time.process_time()
            behind = self._time(lambda: world.on_root(checkpointer.wait, "saved"))
            return Saving(blocking, behind, min(behind, world.broadcast(time.process_time() - cpu_before, "save.cpu")))
        finally:
            if world.is_root:
                shutil.rmtree(run.path, ignore_errors=True)

    def unseen_bytes(self, side: int) -> int:
        """What a whole pass keeps for backward beyond the shortened one that was timed."""
        timed = -(-self.samples // self.job.world.size)
        if timed >= self.state.batch_size:
            return 0
        kept: dict[int, int] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with closing(self._batches(side)) as batches, torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
            self._step(next(batches))
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.learner.model.parameters()}
        return sum(size for at, size in kept.items() if at not in weights) * (self.state.batch_size - timed) // timed

    def _batches(self, side: int) -> Generator[Batch, None, None]:
        config = self.schedule.config
        world = self.job.world
        plan = StepPlan(self.dataset.train_rows, self.samples, config.seed, config.repeats)
        slices = (plan.slice(step, world.rank, world.size, side) for step in self._steps)
        yield from copied_ahead(self.loader.batches(slices), self.job.topology.device)

    def _step(self, batch: Batch, voter: Callable[[], Votes] = Votes) -> Votes:
        state = self.state
        learner = self.learner
        self._done += 1
        while (
            outcome := learner.step(batch, (self._done - 1) % self.schedule.total_steps, state.batch_size, voter)
        ).votes.out_of_memory:
            size = smaller(state.batch_size, -(-self.samples // self.job.world.size), learner.floor)
            state.batch_size = note_out_of_memory(self.job, outcome.ran_out_here, "in a step", size)
        return outcome.votes

    def _repeat(self, work: Callable[[Callable[[], Votes]], Votes], seconds: float) -> float:
        """`work` carries a vote on whether the time is up, and so the ranks stop together."""

        def repeat(limit: float) -> int:
            end = time.monotonic() + limit
            return next(count for count in itertools.count(1) if work(lambda: Votes(log=time.monotonic() > end)).log)

        repeat(WARM_UP_SHARE * seconds)
        counts: list[int] = []
        took = self._time(lambda: counts.append(repeat(seconds)))
        return took / counts[0] * self.schedule.global_batch_size / self.samples

    def _time(self, work: Callable[[], object]) -> float:
        device = self.job.topology.device
        devices.mark(device).synchronize()
        began = time.monotonic()
        work()
        devices.mark(device).synchronize()
        return self.job.world.largest(time.monotonic() - began, "timed")[0]


def _scratch_run(place: Path) -> Path:
    try:
        run = RunFolder(Path(tempfile.mkdtemp(prefix=".tune-", dir=place)))
        run.checkpoints.mkdir()
    except OSError as error:
        raise unwritable_run_dir(place, error) from None
    return run.path
