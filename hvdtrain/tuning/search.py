"""Tries the settings that do not change the results, one at a time, and then times the run with the best."""

import gc
import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from hvdtrain.config import Config
from hvdtrain.data import datasets, loader_setup
from hvdtrain.errors import JobError
from hvdtrain.runs.time_spent import DOMINANT_FRACTION
from hvdtrain.runtime import devices
from hvdtrain.runtime.cluster_checks import check_cluster
from hvdtrain.runtime.console import Console
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import resources
from hvdtrain.runtime.text import join_lines
from hvdtrain.training.component_checks import checked
from hvdtrain.training.plan import Plan
from hvdtrain.training.resolve import check_request, resolve
from hvdtrain.training.supplied import Supplied
from hvdtrain.tuning import estimate
from hvdtrain.tuning.timed_run import TimedRun

# Fractions of the time allowed.
ALONE = 0.02
BOTH = 0.04
SEARCH = 0.55
FINAL = 0.2
VALIDATION = 0.08
SHORTEST_STEP_LIMIT = 1  # seconds
MAX_TIME_RATIO = 0.95  # of a winner's step time to the best so far. A smaller gain may be noise
OF_THE_LOADER = ("num_workers",)
OF_THE_STEP = ("threads", "channels_last")
TABLE_HEADING = "workers  threads  channels_last  loader alone  step alone        both  (images/s)"


@dataclass(frozen=True)
class Measurement:
    """Seconds for one step's images."""

    settings: dict[str, Any]
    loader: float
    step: float
    both: float
    waiting_fraction: float

    def row(self, images: int) -> str:
        workers, threads, channels_last = (str(self.settings[name]).lower() for name in (*OF_THE_LOADER, *OF_THE_STEP))
        loader, step, both = (images / seconds for seconds in (self.loader, self.step, self.both))
        return f"{workers:>7}{threads:>9}{channels_last:>15}{loader:14,.1f}{step:12,.1f}{both:12,.1f}"


class Search:
    def __init__(self, job: Job, config: Config, seconds: float, folder: Path) -> None:
        """Checkpoints are timed in `folder`."""
        self._folder = folder
        self._job = job
        self._config = config
        self._seconds = seconds
        self._muted = replace(job, console=Console(speaks=False, width=None))
        self._steps = itertools.count()
        if config.max_steps == 0:
            raise JobError("This run has no steps to time. Raise or drop --max-steps.")
        job.console.say(job.topology.table())
        self._plan, only_once = self._resolve()
        first = TimedRun(job, self._plan, folder, self._steps)
        self._began = time.monotonic()
        self._schedule = first.schedule
        self._starting = time.time() - psutil.Process().create_time() - only_once
        job.console.say(join_lines(self._schedule.describe()))

        sides = estimate.steps_by_side(self._schedule)
        self._side = max(sides, key=lambda side: sides[side] * side**2)
        self._starting += first.shorten_steps(max(SHORTEST_STEP_LIMIT, ALONE * seconds), self._side)
        self._samples = first.samples
        self._plan = replace(self._plan, cut=first.cut)
        # With room to spare, a --batch-size that is given saves the probe, and holds under a smaller --mem too.
        has_room = first.hardware.has_spare_memory and not config.memory_limit
        self._fixed: dict[str, Any] = {"batch_size": first.cut.call_size} if has_room else {}
        self._starting -= job.heartbeat.seconds["probing memory"] if self._fixed else 0
        own = {"num_workers": first.loader.processes, "threads": first.hardware.fit.threads}
        self._trials: list[Measurement] = []
        job.console.say(TABLE_HEADING)
        self._try(first, job.world.broadcast(own | {"channels_last": self._plan.config.channels_last}, "first"))

    def best(self) -> Measurement:
        best = self._trials[0]
        world = self._job.world
        for name, value in world.broadcast(list(self._changes(best)), "changes"):
            if world.broadcast(time.monotonic() - self._began > SEARCH * self._seconds, "late"):
                self._job.console.say("There is no time left to try more settings. Raise --seconds to try them.")
                break
            settings = best.settings | {name: value}
            trial = self._try(self._timed_run(settings), settings)
            best = trial if trial.both < MAX_TIME_RATIO * best.both else best
        return best

    def report(self, best: Measurement) -> dict[str, Any]:
        """Times the winner anew and for longer, since it may have won by luck."""
        job = self._job
        sides = estimate.steps_by_side(self._schedule)
        job.console.say("Timing the best of them, with validation and saving.")
        timed_run = self._timed_run(best.settings)
        on_gpu = job.topology.device.type == "cuda"
        step = {side: timed_run.both(FINAL * self._seconds / len(sides), side) for side in sides}
        validation = timed_run.validation(VALIDATION * self._seconds)
        saving = timed_run.saving()
        seconds = estimate.whole_run(self._schedule, self._starting, step, validation, saving, on_gpu)
        used = resources.process_memory("VmHWM") + resources.children_memory()
        used += 0 if on_gpu else timed_run.unseen_bytes(max(sides))
        by_rank = job.world.gather(used, "memory")
        images = self._schedule.global_batch_size
        return {
            "trials": [
                trial.settings | {name: images / asdict(trial)[name] for name in ("loader", "step", "both")}
                for trial in self._trials
            ],
            "settings": self._fixed | best.settings,
            "bottleneck": bottleneck(best, seconds),
            "timed_share_of_a_step": self._samples / images,
            "seconds": seconds | {"total": sum(seconds.values())},
            "sbatch": estimate.sbatch_options(job.topology, sum(seconds.values()), by_rank),
        }

    def _resolve(self) -> tuple[Plan, float]:
        """Also the seconds that the run will not spend, since it finds the index that this leaves."""
        job = self._job
        config = self._config
        check_cluster(job)
        request = check_request(job.world, config, Supplied(), RunFolder(config.run_dir) if config.run_dir else None)
        devices.configure(job.options, config.precision, job.world, job.topology)
        plan = resolve(job, request)
        if plan.checkpoint:  # a run that has begun is timed as a whole
            plan = checked(job, replace(plan, checkpoint=None, finished_summary=None))
        indexing = job.heartbeat.seconds["indexing"]
        began = time.monotonic()
        datasets.open_dataset(self._muted, config)
        indexing_again = job.heartbeat.seconds["indexing"] - indexing
        return plan, time.monotonic() - began + indexing - indexing_again

    def _changes(self, first: Measurement) -> Iterator[tuple[str, Any]]:
        """Those of the slower side come first. A setting that a flag gives is kept."""
        cores = self._job.topology.cores
        now = first.settings
        workers = [min(cores, loader_setup.MAX_WORKERS), max(1, now["num_workers"] // 2), 0]
        values: dict[str, list[Any]] = {
            "channels_last": [] if self._plan.fails_on_channels_last else [not now["channels_last"]],
            "threads": [max(1, now["threads"] // 2), max(1, now["threads"] // 4)],
            "num_workers": workers if self._job.has_forkserver else [],
        }
        if self._config.threads == "auto" and self._config.asked_threads:  # by OMP_NUM_THREADS
            del values["threads"]
        if self._config.deterministic:  # those of the step change how sums are rounded
            values = {name: values[name] for name in OF_THE_LOADER}
        for name in reversed(values) if first.loader > first.step else values:
            if name not in self._config.origin.overrides:
                yield from ((name, value) for value in dict.fromkeys(values[name]) if value != now[name])

    def _timed_run(self, settings: dict[str, Any]) -> TimedRun:
        gc.collect()  # the last one's model
        config = replace(self._plan.config, **self._fixed | settings)
        return TimedRun(self._muted, replace(self._plan, config=config), self._folder, self._steps, self._samples)

    def _try(self, timed_run: TimedRun, settings: dict[str, Any]) -> Measurement:
        def trial_with_same(names: tuple[str, ...]) -> Measurement | None:
            return next((old for old in self._trials if all(old.settings[n] == settings[n] for n in names)), None)

        alone = ALONE * self._seconds
        side = self._side
        same_loader = trial_with_same(OF_THE_LOADER)
        loader = same_loader.loader if same_loader else timed_run.loader_alone(alone, side)
        same_step = trial_with_same(OF_THE_STEP)
        step, waiting = (same_step.step, same_step.waiting_fraction) if same_step else timed_run.step_alone(alone, side)
        both = timed_run.both(BOTH * self._seconds, side)
        trial = Measurement(settings, loader, step, both, waiting)
        self._trials.append(trial)
        self._job.console.say(trial.row(self._schedule.global_batch_size))
        timed_run.close()
        return trial


def bottleneck(trial: Measurement, seconds: dict[str, float]) -> str:
    if (longest := max(("training", "validating", "saving"), key=seconds.__getitem__)) != "training":
        return longest
    if trial.loader > trial.step:
        return "loader"
    return "ranks" if trial.waiting_fraction > DOMINANT_FRACTION else "step"
