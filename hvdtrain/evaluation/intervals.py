"""95% confidence intervals of a metric, and of the difference between two sets of runs.

The variance has two components. That of the images comes from a bootstrap of whole groups. That of the seeds is the
variance between seeds, less what the choice of images has put into it. The interval is Student's t, with
Satterthwaite's degrees of freedom.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from hvdtrain.evaluation.scored import Scored
from hvdtrain.tasks.choosing import TASKS
from hvdtrain.tasks.metric import Metric
from hvdtrain.tasks.outputs import take

RESAMPLES = 400
MAX_RANKED_LOGITS = 2**22  # each resample of an AUROC or an mAP sorts them all


class NoInterval(Exception):
    """Its text says why."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    units: int  # how many groups or images were resampled


class Variance(NamedTuple):
    size: float
    degrees_of_freedom: int


def of_one(scored: Scored, metric: Metric) -> Estimate:
    """It is about the choice of images, and says nothing of other seeds."""
    values = _resampled(scored, metric, seed=0)
    units = len(np.unique(scored.units))
    variance = _of_images(values, units, splits=1)
    if np.nanmin(values) == np.nanmax(values):
        raise NoInterval("every resample of the images gives the same value")
    return _estimate(values[0], [variance], units)


def of_difference(first: Sequence[Scored], second: Sequence[Scored], metric: Metric) -> Estimate:
    """The mean of `second` less that of `first`. Runs on the same images are seeds, and runs on others are folds."""
    everyone = _with_shared_groups([*first, *second])
    sides = [_by_images(everyone[: len(first)]), _by_images(everyone[len(first) :])]
    if sides[0].keys() != sides[1].keys():
        raise NoInterval("they were not scored on the same images and labels")
    folds = [np.unique(runs[0].units) for runs in sides[0].values()]
    units = len(np.unique(np.concatenate(folds)))
    if units < sum(map(len, folds)):
        raise NoInterval("the runs of each were scored on images that overlap only in part")
    of_first, of_second = (_by_seed(side, metric) for side in sides)
    differences = of_second.mean(0) - of_first.mean(0)
    variances = [_of_images(differences, units, len(folds)), _of_seeds(of_first), _of_seeds(of_second)]
    return _estimate(differences[0], variances, units)


def _with_shared_groups(runs: list[Scored]) -> list[Scored]:
    """A run that was not told the groups has them from one that was."""
    known = {image: group for run in runs for image, group in zip(run.images, run.groups, strict=True) if group}
    if not known:
        return runs
    return [run._replace(groups=np.array([known.get(image, 0) for image in run.images], np.uint64)) for run in runs]


def _by_images(runs: Sequence[Scored]) -> dict[int, list[Scored]]:
    found = defaultdict(list)
    for run in runs:
        found[run.digest].append(run)
    return dict(sorted(found.items()))


def _by_seed(folds: dict[int, list[Scored]], metric: Metric) -> np.ndarray:
    """Seeds x values, each the mean over the folds."""
    if len(set(map(len, folds.values()))) > 1:
        raise NoInterval("some folds have more seeds than others")
    return np.mean([[_resampled(run, metric, seed) for run in runs] for seed, runs in enumerate(folds.values())], 0)


def _resampled(scored: Scored, metric: Metric, seed: int) -> np.ndarray:
    """The metric on the images as they are, and then on each resample. One seed draws the same groups in any run."""
    if metric.ranks_images and scored.outputs.logits.size > MAX_RANKED_LOGITS:
        raise NoInterval(f"that of {metric.label} is limited to {MAX_RANKED_LOGITS:,} logits")
    make = TASKS[scored.head.task].totals
    judged = make(scored.head, metric.ranks_images).judge(scored.outputs)
    units, unit_of_image = np.unique(scored.units, return_inverse=True)
    random = np.random.RandomState(seed)
    times_drawn = np.ones(len(units), np.int64)
    values = []
    for _ in range(1 + RESAMPLES):
        totals = make(scored.head, metric.ranks_images)
        totals.add(take(judged, np.repeat(np.arange(len(unit_of_image)), times_drawn[unit_of_image])))
        totals.finish()
        values.append(totals.metrics().get(metric.name, math.nan))
        times_drawn = np.bincount(random.randint(len(units), size=len(units)), minlength=len(units))
    return np.array(values)


def _of_images(values: np.ndarray, units: int, splits: int) -> Variance:
    """The bootstrap falls short by one unit in each split that it resamples."""
    if units <= splits:
        raise NoInterval("a split has only one group or image")
    defined = values[1:][np.isfinite(values[1:])]
    if not math.isfinite(values[0]) or len(defined) < RESAMPLES / 2:
        raise NoInterval("the metric is not defined on these images, or on most resamples of them")
    return Variance(float(defined.var(ddof=1)) * units / (units - splits), units - splits)


def _of_seeds(values: np.ndarray) -> Variance:
    seeds = len(values)
    if seeds == 1:
        return Variance(0, 1)
    from_images = np.nanmean((values[:, 1:] - values[:, :1]).var(0, ddof=1))
    return Variance(max(0, float(values[:, 0].var(ddof=1) - from_images)) / seeds, seeds - 1)


def _estimate(value: float, variances: list[Variance], units: int) -> Estimate:
    total = sum(each.size for each in variances)
    reach = 0.0
    if total:
        degrees_of_freedom = total**2 / sum(each.size**2 / each.degrees_of_freedom for each in variances)
        reach = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(total)
    return Estimate(float(value), float(value - reach), float(value + reach), units)
