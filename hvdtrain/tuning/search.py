"""Tries the settings that leave the maths alone, one at a time, and then times the run with the best."""

import gc
import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from hvdtrain.cluster import checks, resources
from hvdtrain.config import Config
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.job import datasets, splits
from hvdtrain.job.lifecycle import Job
from hvdtrain.runs.console import Console
from hvdtrain.training.reporter import DOMINANT_SHARE
from hvdtrain.tuning import estimate
from hvdtrain.tuning.rehearsal import Rehearsal

# Shares of the time allowed.
ALONE, BOTH, SEARCH, FINAL, VALIDATION = 0.02, 0.04, 0.55, 0.2, 0.08
SHORTEST_STEP_LIMIT = 1  # seconds
WORTH_IT = 0.95  # a smaller gain may be noise
OF_THE_LOADER, OF_THE_STEP = ("num_workers",), ("threads", "channels_last")
TABLE_HEADING = "workers  threads  channels_last  loader alone  step alone        both  (images/s)"


@dataclass(frozen=True)
class Trial:
    """Seconds for one step's images."""

    settings: dict[str, Any]
    loader: float
    step: float
    both: float
    waiting_share: float

    def row(self, images: int) -> str:
        workers, threads, channels_last = (str(self.settings[name]).lower() for name in (*OF_THE_LOADER, *OF_THE_STEP))
        loader, step, both = (images / seconds for seconds in (self.loader, self.step, self.both))
        return f"{workers:>7}{threads:>9}{channels_last:>15}{loader:14,.1f}{step:12,.1f}{both:12,.1f}"


class Search:
    def __init__(self, job: Job, config: Config, seconds: float) -> None:
        self._job, self._config, self._seconds = job, config, seconds
        self._muted, self._steps = replace(job, console=Console(speaks=False, width=None)), itertools.count()
        if config.max_steps == 0:
            raise JobError("This run has no steps to time. Raise or drop --max-steps.")
        job.console.say(job.topology.table())
        self._dataset, only_once = self._open_data()
        first = Rehearsal(job, config, self._dataset, self._steps)
        self._began, self._schedule = time.monotonic(), first.schedule
        self._starting = time.time() - psutil.Process().create_time() - only_once
        job.console.say("\n".join(self._schedule.describe(job.world.size)))

        sides = estimate.steps_by_side(self._schedule)
        self._side = max(sides, key=lambda side: sides[side] * side**2)
        self._starting += first.shorten_steps(max(SHORTEST_STEP_LIMIT, ALONE * seconds), self._side)
        self._samples = first.samples
        # With room to spare, a pass size that is given saves the probe, and holds under a smaller --mem too.
        has_room = first.state.roomy and not config.memory_limit
        self._fixed: dict[str, Any] = {"batch_size": first.state.batch_size} if has_room else {}
        self._starting -= job.pulse.seconds["probing memory"] if self._fixed else 0
        own = {"num_workers": first.loader.processes, "threads": first.state.threads}
        self._trials: list[Trial] = []
        job.console.say(TABLE_HEADING)
        self._try(first, job.world.broadcast(own | {"channels_last": config.channels_last}, "first"))

    def best(self) -> Trial:
        best, world = self._trials[0], self._job.world
        for name, value in world.broadcast(list(self._changes(best)), "changes"):
            if world.broadcast(time.monotonic() - self._began > SEARCH * self._seconds, "late"):
                self._job.console.say("There is no time for more settings. --seconds allows more.")
                break
            settings = best.settings | {name: value}
            trial = self._try(self._rehearsal(settings), settings)
            best = trial if trial.both < WORTH_IT * best.both else best
        return best

    def report(self, best: Trial, place: Path) -> dict[str, Any]:
        """Times the winner anew and for longer, since it may have won by luck. Checkpoints are timed in `place`."""
        job, sides = self._job, estimate.steps_by_side(self._schedule)
        job.console.say("Timing the best of them, with validation and saving.")
        rehearsal, on_gpu = self._rehearsal(best.settings), job.topology.device.type == "cuda"
        step = {side: rehearsal.both(FINAL * self._seconds / len(sides), side) for side in sides}
        validation, saving = rehearsal.validation(VALIDATION * self._seconds), rehearsal.saving(place)
        seconds = estimate.whole_run(self._schedule, self._starting, step, validation, saving, on_gpu)
        used = resources.process_memory("VmHWM") + resources.children_memory()
        used += 0 if on_gpu else rehearsal.unseen_bytes(max(sides))
        by_rank, images = job.world.gather(used, "memory"), self._schedule.global_batch_size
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

    def _open_data(self) -> tuple[Dataset, float]:
        """Also the seconds that the run will not spend, since it finds the index that this leaves."""
        job, config = self._job, self._config
        problems = list(checks.problems(config, job.launch, job.topology, job.network))
        checks.announce(checks.merge(job.world, job.topology, problems, "checks"), job.console.say)
        job.world.on_root(lambda: datasets.check_paths(config), "paths")
        datasets.open_dataset(job, config)
        indexing, began = job.pulse.seconds["indexing"], time.monotonic()
        dataset = datasets.open_dataset(self._muted, config)
        indexing_again = job.pulse.seconds["indexing"] - indexing
        return splits.for_training(dataset, config), time.monotonic() - began + indexing - indexing_again

    def _changes(self, first: Trial) -> Iterator[tuple[str, Any]]:
        """Those of the slower side come first. A setting that a flag gives is kept."""
        cores, now = self._job.topology.cores, first.settings
        workers = [min(cores, datasets.MAX_WORKERS), max(1, now["num_workers"] // 2), 0]
        values: dict[str, list[Any]] = {
            "channels_last": [not now["channels_last"]],
            "threads": [max(1, now["threads"] // 2), max(1, now["threads"] // 4)],
            "num_workers": workers if self._job.has_forkserver else [],
        }
        for name in reversed(values) if first.loader > first.step else values:
            if name not in self._config.origin.overrides:
                yield from ((name, value) for value in dict.fromkeys(values[name]) if value != now[name])

    def _rehearsal(self, settings: dict[str, Any]) -> Rehearsal:
        gc.collect()  # the last one's model
        config = replace(self._config, **self._fixed | settings)
        return Rehearsal(self._muted, config, self._dataset, self._steps, self._samples)

    def _try(self, rehearsal: Rehearsal, settings: dict[str, Any]) -> Trial:
        def like(names: tuple[str, ...]) -> Trial | None:
            return next((old for old in self._trials if all(old.settings[n] == settings[n] for n in names)), None)

        alone, side = ALONE * self._seconds, self._side
        loader = old.loader if (old := like(OF_THE_LOADER)) else rehearsal.loader_alone(alone, side)
        step, waiting = (
            (old.step, old.waiting_share) if (old := like(OF_THE_STEP)) else rehearsal.step_alone(alone, side)
        )
        self._trials.append(Trial(settings, loader, step, rehearsal.both(BOTH * self._seconds, side), waiting))
        self._job.console.say(self._trials[-1].row(self._schedule.global_batch_size))
        rehearsal.close()
        return self._trials[-1]


def bottleneck(trial: Trial, seconds: dict[str, float]) -> str:
    if (longest := max(("training", "validating", "saving"), key=seconds.__getitem__)) != "training":
        return longest
    if trial.loader > trial.step:
        return "loader"
    return "ranks" if trial.waiting_share > DOMINANT_SHARE else "step"
