"""Tells the user how the run goes and where its time goes. Every rank calls it; rank 0 writes."""

import io
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdtrain.data.loading.decoding import to_pil
from hvdtrain.data.loading.loader import Batch
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runs import time_spent as bottlenecks
from hvdtrain.runs.time_spent import PHASES
from hvdtrain.runtime.accumulator import LOSS, SAMPLES, TERM, Sums, add_to
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.gradients.cut import divide_up
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.resources import process_memory
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.timing import BUSY_PHASES, STEP_PHASES, TRAINING_PHASES, PhaseTimer, SlowRankWatch
from hvdtrain.tasks.names import MAIN_METRIC, METRICS, metrics_to_show, own_metrics
from hvdtrain.training.step import Trainer

GRID_IMAGES = 16
GRID_COLUMNS = 8
NEARLY_BLACK = 16  # the white of a 12-bit image that is read as 16 bits is 15


class TimeSpent(NamedTuple):
    fractions: dict[str, float]  # by the names in PHASES; empty if no step was taken
    slowest_rank: int


class Logged(NamedTuple):
    """A point of the training curves, as the console needs it."""

    line: str
    busy_seconds_here: float
    busy_seconds_in_all: float


class Reporter:
    def __init__(
        self, job: Job, schedule: Schedule, trainer: Trainer, log: MetricsLog, progress: dict[str, Any]
    ) -> None:
        """`progress` is kept up to date for `hvdtrain status`."""
        self._job = job
        self._schedule = schedule
        self._state = trainer.state
        self._task = trainer.task
        self._accumulator = trainer.backward.rank_metrics
        self._micro_batching = trainer.backward.micro_batching
        self.log = log
        self._optimizer = trainer.optimizer
        self._progress = progress
        progress.update(last_step=schedule.last_step, is_synthetic=schedule.config.synthetic, task=schedule.config.task)
        self._began = time.monotonic()
        self._since_start = PhaseTimer(job)
        self._since_log = PhaseTimer(job)
        self._since_validation = PhaseTimer(job)
        self._slow_ranks = SlowRankWatch(job)
        self._images_per_second: float | None = None
        self._bar_text = ""
        self._unprinted: Logged | None = None

    def after_step(self, batch: Batch) -> None:
        step = self._state.step
        last_step = self._schedule.last_step
        done = step - self._state.first_step
        seconds_left = (time.monotonic() - self._began) / done * (last_step - step)
        step_seconds = self._since_start.seconds(STEP_PHASES) / done
        self._progress.update(step=step, seconds_left=round(seconds_left), step_seconds=step_seconds)
        if not self._job.world.is_root:
            return
        if done == 1 and batch.images.dtype == torch.uint8:
            self._show_samples(batch.images[:GRID_IMAGES].cpu().numpy())
        throughput = self._throughput_since_start()
        self._progress["images_per_second"] = throughput
        if sums := self._accumulator.sums:
            self._progress["train_loss"] = sums[LOSS] / sums[SAMPLES]
            self._bar_text = f"loss {self._progress['train_loss']:.3f}, {throughput:,.0f} images/s"
        self._job.console.advance(step, last_step, f"epoch {self._epoch()}", self._bar_text)

    def log_training(self) -> None:
        """Writes the steps since the last call to the metrics log, and nothing to the console."""
        job = self._job
        step = self._state.step
        with job.heartbeat.doing(Phase.COMPUTING):  # a throughput is true only once the device has caught up
            own = self._accumulator.take()
        if not own:
            return
        self._images_per_second = self._throughput_since_start()
        busy_here = self._busy_seconds_at_average_load()
        sums = self._of_all_ranks(own | {"busy_seconds": busy_here})
        losses = {name: total / sums[SAMPLES] for name, total in sums.items() if name == LOSS or name.startswith(TERM)}
        self._progress["train_loss"] = losses[LOSS]
        lr = self._schedule.lr(step - 1) * self._optimizer.lr_ratio
        throughput = sums[SAMPLES] / self._since_log.seconds(TRAINING_PHASES)
        self._since_log.restart()
        self.log_metrics(
            {
                **{f"train_{name}": value for name, value in losses.items()},
                **self._task.training_metrics(sums),
                "lr": lr,
                "images_per_second": throughput,
                "memory_mib": self._memory_bytes() / 2**20,
            }
        )
        described = "  ".join(f"{name.removeprefix(TERM)} {value:.4f}" for name, value in losses.items())
        line = (
            f"epoch {self._epoch()}  step {step}/{self._schedule.last_step}  {described}  lr {lr:.3g}  "
            f"{throughput:,.1f} images/s  {format_duration(self._progress['seconds_left'])} left"
        )
        self._unprinted = Logged(line, busy_here, sums["busy_seconds"])

    def print_training(self) -> None:
        """Prints the latest point, once. Slow ranks are looked for only here, since a short interval would hide one."""
        if not (logged := self._unprinted):
            return
        self._unprinted = None
        self._job.console.say(logged.line, on_terminal=False)
        self._slow_ranks.check(logged.busy_seconds_here, logged.busy_seconds_in_all, self._micro_batching.working_ranks)

    def time_since_validation(self) -> TimeSpent:
        timer = self._since_validation
        seconds = dict(zip(PHASES, timer.seconds_of_all_ranks(PHASES.values()), strict=True))
        _, slowest_rank = self._job.world.largest(timer.seconds(BUSY_PHASES), "slowest")
        timer.restart()
        total = sum(seconds.values())
        return TimeSpent({name: each / total for name, each in seconds.items() if total}, slowest_rank)

    def log_validation(self, metrics: dict[str, Any], time_spent: TimeSpent) -> None:
        """It calls no collective."""
        say = self._job.console.say
        split = "test" if metrics["val_split"] == "test" else "validation"
        config = self._schedule.config
        shown = [metric for metric in metrics_to_show(config.task, len(self._task.card.classes)) if metric.is_printed]
        if config.metric:
            shown += own_metrics(METRICS[config.task], metrics)
        described = "  ".join(metric.describe(metrics[metric.name]) for metric in shown)
        say(f"epoch {self._epoch()}  step {self._state.step}  {split}: {described}")
        if "val_warning" in metrics:
            say(f"  {metrics['val_warning']}")
        if time_spent.fractions:
            self._describe_time(time_spent)
            metrics = metrics | {f"share_{name}": fraction for name, fraction in time_spent.fractions.items()}
            metrics["slowest_rank"] = time_spent.slowest_rank
        self.log_metrics(metrics)

    def show_results(self, latest: dict[str, Any], best: float | None) -> None:
        """Publishes the latest and the best metric for `hvdtrain status`."""
        main = MAIN_METRIC[self._schedule.config.task]
        self._progress.update({name: latest.get(name) for name in (main.name, "val_warning")})
        self._progress[main.name_of_best] = best

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        step = self._state.step
        self.log.log(step, {"epoch": step / self._schedule.steps_per_epoch} | metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"images_per_second": self._images_per_second}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._images_per_second = state["images_per_second"]

    def summary_fields(self) -> dict[str, Any]:
        return self.state_dict()

    def _busy_seconds_at_average_load(self) -> float:
        """A rank is not slow for having more micro-batches than the others."""
        micro_batching = self._micro_batching
        if not micro_batching.samples:
            return 0
        usual_samples = micro_batching.cut.samples / micro_batching.working_ranks
        return self._slow_ranks.busy_seconds() * usual_samples / micro_batching.samples

    def _of_all_ranks(self, own: Sums) -> Sums:
        """One sum serves the names that every rank has. A loss's terms may differ between ranks, and cost more."""
        world = self._job.world
        names = (LOSS, SAMPLES, "busy_seconds", *self._task.statistics)
        terms = {name: total for name, total in own.items() if name.startswith(TERM)}
        values = torch.tensor([len(terms), *(own.get(name, 0) for name in names)], dtype=torch.float64)
        has_terms, *totals = world.sum(values, "line").tolist()
        sums = dict(zip(names, totals, strict=True))
        if has_terms:
            for of_rank in world.gather(terms, "terms"):
                add_to(sums, of_rank)
        return sums

    def _describe_time(self, time_spent: TimeSpent) -> None:
        job = self._job
        fractions, rank = time_spent
        job.console.say(
            f"  time: {bottlenecks.describe(fractions)}; slowest: rank {rank} on {job.topology.hosts[rank]}"
        )
        if advice := bottlenecks.advise(fractions, self._schedule.config.synthetic, job.topology.is_crowded):
            job.console.say(f"  {advice}")

    def _show_samples(self, images: np.ndarray) -> None:
        columns = min(GRID_COLUMNS, len(images))
        starts = range(0, len(images) - columns + 1, columns)
        grid = np.vstack([np.hstack(list(images[start : start + columns])) for start in starts])
        png = io.BytesIO()
        to_pil(grid).save(png, "PNG", compress_level=1)
        self.log.picture(self._state.step, "samples", png.getvalue(), height=grid.shape[0], width=grid.shape[1])
        brightest = np.median(images.max(axis=(1, 2, 3)))
        if brightest < NEARLY_BLACK:
            self._job.console.say(
                f"WARNING: the first images are nearly black: half reach only {brightest:.0f} of 255. In files of "
                "16 or 32 bits, white is 65,535. If yours use fewer bits, scale them up, or save them with 8."
            )

    def _memory_bytes(self) -> int:
        on_gpu = self._job.topology.device.type == "cuda"
        return torch.cuda.memory_reserved() if on_gpu else process_memory("VmRSS")

    def _throughput_since_start(self) -> float:
        images = (self._state.step - self._state.first_step) * self._schedule.global_batch_size
        return images / self._since_start.seconds(TRAINING_PHASES)

    def _epoch(self) -> str:
        epoch = divide_up(self._state.step, self._schedule.steps_per_epoch)
        return f"{epoch}/{self._schedule.config.epochs}"
