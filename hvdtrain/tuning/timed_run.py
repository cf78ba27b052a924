"""Times the phases of a run under one choice of settings, with the run's own trainer, loader and validator."""

import itertools
import secrets
import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import StepPlan, take
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.errors import unwritable_run_dir
from hvdtrain.evaluation.validation import Validator
from hvdtrain.runtime import devices
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.cut import divide_up
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.tasks.outputs import Head
from hvdtrain.training.build import build
from hvdtrain.training.hardware import Hardware
from hvdtrain.training.plan import Plan

FIRST_SAMPLES = 8  # for each rank
WARM_UP_FRACTION = 0.2


@dataclass(frozen=True)
class Saving:
    blocking: float  # seconds for which training stands still
    behind: float  # for which the files are then written
    behind_on_cpu: float


class TimedRun:
    """Every rank makes the same calls, and gets the same times. Those of a step are for the whole global batch."""

    def __init__(self, job: Job, plan: Plan, folder: Path, steps: Iterator[int], samples: int = 0) -> None:
        """`steps` number the batches, so that no timed run reads what another has left in the page cache.

        Checkpoints are timed in a hidden folder in `folder`.
        """
        has_forkserver = job.has_forkserver and plan.config.runtime.wants_workers
        self.job = replace(job, cleanup=ExitStack(), has_forkserver=has_forkserver)
        job.cleanup.push(self.job.cleanup)
        self.dataset = plan.dataset
        self.schedule = plan.schedule
        self._steps = steps
        self._scratch = RunFolder(folder / job.world.broadcast(f".tune-{secrets.token_hex(4)}", "scratch"))
        with job.heartbeat.doing("building the model"):
            self._loop = build(self.job, plan, self._scratch.attempt(1), progress={})
        self.cut = self.hardware.micro_batching.cut  # of the real run
        self._shorten_to(samples or self.cut.samples)

    @property
    def hardware(self) -> Hardware:
        return self._loop.saver.hardware

    @property
    def loader(self) -> Loader:
        return self._loop.batches.loader

    def close(self) -> None:
        self.job.cleanup.close()
        del self._loop

    def shorten_steps(self, seconds: float, side: int) -> float:
        """Times fewer samples if a whole step would take far over `seconds`. Returns a first step's extra seconds."""
        ranks = self.hardware.micro_batching.working_ranks
        whole = self.schedule.global_batch_size
        extra = 0.0
        wanted = min(whole, FIRST_SAMPLES * ranks)
        while True:
            self._shorten_to(wanted)
            with closing(self._batches(side)) as batches:
                first, second = (self._time(lambda: self._step(next(batches))) for _ in range(2))
            extra = max(extra, first - second)
            fitting = int(self.samples * seconds / second)
            at_once = self.cut.call_size * ranks
            wanted = whole if whole <= 2 * fitting else fitting - (fitting % at_once if fitting > at_once else 0)
            if self.samples == whole or wanted < min(whole, 1.5 * self.samples):
                return extra

    def loader_alone(self, seconds: float, side: int) -> float:
        with closing(self._batches(side)) as batches:

            def load(is_over: Callable[[], Votes]) -> Votes:
                next(batches)
                return votes.count(self.job.world, is_over(), name="loader.votes").votes

            return self._repeat(load, seconds)

    def step_alone(self, seconds: float, side: int) -> tuple[float, float]:
        """Its seconds, and the fraction of them in which ranks wait for each other."""
        with closing(self._batches(side)) as batches:
            batch = next(batches)
        spent = self.job.heartbeat.seconds
        began = time.monotonic()
        waited = spent[Phase.WAITING]
        step_seconds = self._repeat(lambda is_over: self._step(batch, is_over), seconds)
        fraction = torch.tensor([(spent[Phase.WAITING] - waited) / (time.monotonic() - began)])
        return step_seconds, float(self.job.world.sum(fraction, "waiting")) / self.job.world.size

    def both(self, seconds: float, side: int) -> float:
        with closing(self._batches(side)) as batches:
            return self._repeat(lambda is_over: self._step(next(batches), is_over), seconds)

    def validation(self, seconds: float) -> float:
        """Of the whole split, from as much of it as there is time for."""
        validation = self._loop.validation
        rows = self.dataset.val_rows
        skipped = SkippedImages(self.job, self.dataset, max_fraction=1)

        def validate(model: nn.Module, count: int) -> float:
            spread = take(rows, np.linspace(0, len(rows) - 1, count, dtype=int))
            validator = Validator(validation.validator.inference, spread, skipped)
            evaluator = Evaluator(Head.of(validation.weights.card()), len(rows))
            return self._time(lambda: validator.run(model, evaluator))

        count = min(len(rows), self.samples)
        with validation.weights.in_model() as model:
            validate(model, count)  # the first has kernels to choose
            while (took := validate(model, count)) < seconds / 3 and count < len(rows):
                count = min(len(rows), int(count * seconds / took))
        return took * len(rows) / count

    def saving(self) -> Saving:
        world = self.job.world
        saver = self._loop.saver
        validation = self._loop.validation
        validation.best.consider(
            0, {MAIN_METRIC[self.schedule.config.task].name: 0}, validation.weights.copy(), validation.weights.card()
        )
        world.on_root(lambda: _make_scratch(self._scratch), "scratch.made")
        try:
            blocking = self._time(saver.save)
            cpu_before = time.process_time()
            behind = self._time(saver.wait)
            return Saving(blocking, behind, min(behind, world.broadcast(time.process_time() - cpu_before, "save.cpu")))
        finally:
            if world.is_root:
                shutil.rmtree(self._scratch.path, ignore_errors=True)

    def unseen_bytes(self, side: int) -> int:
        """What a whole micro-batch keeps for backward beyond the shortened one that was timed."""
        timed = self.hardware.micro_batching.cut.largest_call
        if timed >= self.cut.largest_call:
            return 0
        kept: dict[int, int] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with closing(self._batches(side)) as batches, torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
            self._step(next(batches))
        weights = {parameter.untyped_storage().data_ptr() for parameter in self._loop.trainer.model.parameters()}
        activations = sum(size for at, size in kept.items() if at not in weights)
        return activations * (self.cut.largest_call - timed) // timed

    def _shorten_to(self, samples: int) -> None:
        """As many ranks work as in the real run."""
        self.samples = samples  # in a timed step
        cut = self.cut
        if samples < cut.samples:
            size = min(cut.call_size, divide_up(samples, min(cut.count, self.job.world.size)))
            cut = replace(cut, samples=samples).resized(size)
        self.hardware.micro_batching.deal(cut)

    def _batches(self, side: int) -> Generator[Batch, None, None]:
        config = self.schedule.config
        plan = StepPlan(self.dataset.train_rows, self.samples, config.seed, config.repeats)
        requests = (plan.request(step, self.hardware.micro_batching.rows, side) for step in self._steps)
        yield from copied_ahead(self.loader.batches(requests), self.job.topology.device)

    def _step(self, batch: Batch, vote: Callable[[], Votes] = Votes) -> Votes:
        state = self._loop.state
        counted = self._loop.trainer.step(batch, vote)
        state.step %= self.schedule.total_steps
        return counted

    def _repeat(self, work: Callable[[Callable[[], Votes]], Votes], seconds: float) -> float:
        """`work` carries a vote on whether the time is up, and so the ranks stop together."""

        def repeat(limit: float) -> int:
            end = time.monotonic() + limit
            return next(count for count in itertools.count(1) if work(lambda: Votes(log=time.monotonic() > end)).log)

        repeat(WARM_UP_FRACTION * seconds)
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


def _make_scratch(run: RunFolder) -> None:
    try:
        run.path.mkdir(mode=0o700)
        run.checkpoints.mkdir()
    except OSError as error:
        raise unwritable_run_dir(run.path.parent, error) from None
