"""Tells the user how the run goes and where its time goes. Every rank calls it; rank 0 writes."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hvdtrain.data.loading.loader import Batch
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder.metrics_log import MetricsLog
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.resources import process_memory
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.training.learner import Learner
from hvdtrain.training.state import RunState

PHASES = {"data": Phase.LOADING_DATA, "compute": Phase.COMPUTING, "ranks": Phase.WAITING, "saving": Phase.SAVING}
STEP_PHASES = (Phase.LOADING_DATA, Phase.COMPUTING, Phase.WAITING, Phase.TRAINING)
ADVICE = {
    "data": "The loader is the limit: give each rank more cores, or try `hvdtrain pack` or --stage-dir.",
    "ranks": "Ranks wait for each other: look at the slowest, run `hvdtrain doctor`, or try --fp16-allreduce.",
    "saving": "Saving is the limit: checkpoint less often, or put --run-dir on a faster disk.",
}
DOMINANT_SHARE = 0.35
SLOW_RANK_FACTOR = 1.5
SLOW_RANK_SECONDS = 1
SLOW_RANK_REPEAT_SECONDS = 600
GRID_IMAGES = 16
NEARLY_BLACK = 16  # the white of a 12-bit image that is read as 16 bits is 15


class Reporter:
    def __init__(
        self, job: Job, learner: Learner, state: RunState, metrics: MetricsLog | None, progress: dict[str, Any]
    ) -> None:
        self._job = job
        self._state = state
        self._metrics = metrics
        self._progress = progress
        self._schedule = learner.schedule
        self._tally = learner.tally
        self._first_step = state.step
        self._began = time.monotonic()
        self._marks = {mark: Counter(job.heartbeat.seconds) for mark in ("start", "line", "epoch", "slow")}
        self._named_slow: dict[int, float] = {}
        self._note = ""  # beside the bar

    def after_step(self, batch: Batch) -> None:
        state = self._state
        schedule = self._schedule
        sums = self._tally.sums
        done = state.step - self._first_step
        self._progress["step_seconds"] = self._seconds_in(STEP_PHASES, "start") / done
        if not self._metrics:
            return
        if done == 1 and batch.images.dtype == torch.uint8:
            self._show_samples(self._metrics, batch.images[:GRID_IMAGES].cpu().numpy())
        seconds_left = (time.monotonic() - self._began) / done * (schedule.last_step - state.step)
        self._progress.update(step=state.step, last_step=schedule.last_step, seconds_left=round(seconds_left))
        if sums.samples:
            self._note = f"loss {sums.loss / sums.samples:.3f}, {self._rate_since_start():,.0f} images/s"
        self._job.console.advance(state.step, schedule.last_step, f"epoch {self._epoch()}", self._note)

    def log_training(self) -> None:
        job = self._job
        step = self._state.step
        with job.heartbeat.doing(Phase.COMPUTING):  # a rate is true only once the device has caught up
            sums = self._tally.take()
        if not sums.samples:
            return
        self._state.images_per_second = self._rate_since_start()
        busy = self._busy_seconds("slow")
        own = torch.tensor([sums.loss, sums.correct, sums.samples, busy, len(sums.terms)], dtype=torch.float64)
        loss, correct, samples, all_busy, has_terms = job.world.sum(own, "line").tolist()
        terms = Counter[str]()
        for of_rank in job.world.gather(sums.terms, "terms") if has_terms else ():
            terms.update(of_rank)
        on_gpu = job.topology.device.type == "cuda"
        values = {
            "epoch": step / self._schedule.steps_per_epoch,
            "train_loss": loss / samples,
            **{f"train_{name}": total / samples for name, total in terms.items()},
            "train_top1": 100 * correct / samples,
            "lr": self._schedule.lr(step - 1),
            "images_per_second": samples / self._training_seconds("line"),
            "memory_mib": (torch.cuda.memory_reserved() if on_gpu else process_memory("VmRSS")) / 2**20,
        }
        self._marks["line"] = Counter(job.heartbeat.seconds)
        if self._metrics:
            self._metrics.log(step, values)
            named = "".join(f"{name.removeprefix('loss_')} {total / samples:.4f}  " for name, total in terms.items())
            job.console.say(
                f"epoch {self._epoch()}  step {step}/{self._schedule.last_step}  loss {values['train_loss']:.4f}  "
                f"{named}lr {values['lr']:.3g}  {values['images_per_second']:,.1f} images/s  "
                f"{format_duration(self._progress['seconds_left'])} left",
                on_terminal=False,
            )
        if job.world.size > 1 and all_busy > SLOW_RANK_SECONDS:
            self._name_slow_rank(busy, all_busy)

    def log_epoch(self, figures: dict[str, Any]) -> None:
        """After validation: its figures, the shares of the time since the last, and the slowest rank."""
        job = self._job
        own = torch.tensor([self._seconds_in([phase], "epoch") for phase in PHASES.values()], dtype=torch.float64)
        seconds = job.world.sum(own, "shares")
        _, slowest = job.world.largest(self._busy_seconds("epoch"), "slowest")
        self._marks["epoch"] = Counter(job.heartbeat.seconds)
        if not self._metrics:
            return
        split = "test" if figures["val_split"] == "test" else "validation"
        job.console.say(
            f"epoch {self._epoch()}  step {self._state.step}  {split}: top-1 {figures['val_top1']:.2f}%  "
            f"top-5 {figures['val_top5']:.2f}%  loss {figures['val_loss']:.4f}  "
            f"balanced {figures['val_balanced_accuracy']:.2f}%  macro F1 {figures['val_macro_f1']:.2f}%"
        )
        if "val_warning" in figures:
            job.console.say(f"  {figures['val_warning']}")
        self._progress.update(val_top1=figures["val_top1"], val_warning=figures.get("val_warning"))
        if seconds.sum():
            shares = dict(zip(PHASES, (seconds / seconds.sum()).tolist(), strict=True))
            figures = figures | {f"share_{name}": share for name, share in shares.items()} | {"slowest_rank": slowest}
            job.console.say(
                f"  time: waiting for data {shares['data']:.0%}, computing {shares['compute']:.0%}, waiting for other "
                f"ranks {shares['ranks']:.0%}, saving {shares['saving']:.0%}; slowest: {self._rank(slowest)}"
            )
            if shares[worst := max(ADVICE, key=shares.__getitem__)] > DOMINANT_SHARE:
                crowded = worst == "ranks" and job.topology.is_crowded
                advice = "There are more ranks than cores, so they take turns." if crowded else ADVICE[worst]
                job.console.say(f"  {advice}")
        self.log_figures(figures)

    def log_figures(self, figures: dict[str, float]) -> None:
        if self._metrics:
            self._metrics.log(self._state.step, {"epoch": self._state.step / self._schedule.steps_per_epoch} | figures)

    def note_position(self) -> None:
        """Before a checkpoint: a resume cuts the metrics back to here."""
        self._state.metrics_bytes = self._metrics.bytes_written if self._metrics else 0

    def _show_samples(self, metrics: MetricsLog, images: np.ndarray) -> None:
        metrics.image_grid(self._state.step, "samples", images)
        if (brightest := np.median(images.max(axis=(1, 2, 3)))) < NEARLY_BLACK:
            self._job.console.say(
                f"WARNING: the first images are nearly black: half reach only {brightest:.0f} of 255. In files of "
                "16 or 32 bits, white is 65,535. If yours use fewer bits, scale them up, or save them with 8."
            )

    def _name_slow_rank(self, busy: float, all_busy: float) -> None:
        job = self._job
        longest, rank = job.world.largest(busy, "busy")
        usual = (all_busy - longest) / (job.world.size - 1)
        self._marks["slow"] = Counter(job.heartbeat.seconds)
        is_news = time.monotonic() - self._named_slow.get(rank, -SLOW_RANK_REPEAT_SECONDS) >= SLOW_RANK_REPEAT_SECONDS
        if longest > SLOW_RANK_FACTOR * usual and longest - usual > SLOW_RANK_SECONDS / 2 and is_news:
            self._named_slow[rank] = time.monotonic()
            evidence = f"{longest:.1f} s for work that took the others {usual:.1f} s"
            job.console.say(f"WARNING: {self._rank(rank)} is slow: {evidence}.")

    def _rate_since_start(self) -> float:
        images = (self._state.step - self._first_step) * self._schedule.global_batch_size
        return images / self._training_seconds("start")

    def _seconds_in(self, phases: Iterable[Phase], since: str) -> float:
        now = self._job.heartbeat.seconds
        then = self._marks[since]
        return sum(now[phase] - then[phase] for phase in phases)

    def _training_seconds(self, since: str) -> float:
        return self._seconds_in((*STEP_PHASES, Phase.SAVING), since)

    def _busy_seconds(self, since: str) -> float:
        return self._seconds_in((Phase.LOADING_DATA, Phase.COMPUTING), since)

    def _epoch(self) -> str:
        return f"{-(-self._state.step // self._schedule.steps_per_epoch)}/{self._schedule.config.epochs}"

    def _rank(self, rank: int) -> str:
        return f"rank {rank} on {self._job.topology.members[rank].host}"
