"""How often the 95% interval of `hvdtrain compare` covers the true difference, in simulated experiments.

python -m benchmarks.coverage [TRIALS]
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from hvdtrain.evaluation import intervals
from hvdtrain.evaluation.scored import Scored
from hvdtrain.tasks.choosing import TASKS
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.tasks.outputs import Head, Outputs, take

SKILLS = (1.0, 1.2)  # of the two settings
POPULATION = 400_000


@dataclass(frozen=True)
class Case:
    """Each group is easier or harder for both settings, and for each by itself. So is each image, and each seed."""

    task: str
    groups: int
    group_size: int = 1
    folds: int = 1
    seeds: int = 1
    seed_spread: float = 0

    def draw(self, random: np.random.RandomState) -> list[list[Scored]]:
        count = self.groups * self.group_size
        groups = np.arange(count) // self.group_size
        truth = random.randint(2, size=(count, 2))
        shared = 0.5 * random.randn(self.groups, 1)[groups] + 0.5 * random.randn(count, 2)
        sides = []
        for skill in SKILLS:
            own = skill + shared + 0.6 * random.randn(self.groups, 1)[groups]
            margins = [
                own + self.seed_spread * random.randn() + 0.4 * random.randn(count, 2) for _ in range(self.seeds)
            ]
            runs = [self._scored(truth, margin, groups) for margin in margins]
            sides.append([_fold(run, groups % self.folds == fold) for run in runs for fold in range(self.folds)])
        return sides

    def true_difference(self) -> float:
        random = np.random.RandomState(0)
        seeds = 1 if not self.seed_spread else 1000
        whole = replace(self, groups=POPULATION // seeds * (20 if seeds > 1 else 1), group_size=1, folds=1, seeds=1)
        values = np.mean([[_metric(side[0]) for side in whole.draw(random)] for _ in range(seeds)], 0)
        return float(values[1] - values[0])

    def _scored(self, truth: np.ndarray, margins: np.ndarray, groups: np.ndarray) -> Scored:
        logits = (margins * (2 * truth - 1)).astype(np.float32)
        labels = truth[:, 0]
        outputs = Outputs.of(labels, truth.astype(float), logits)
        if self.task == "classification":
            outputs = Outputs.of(labels, np.empty((len(labels), 0)), np.pad(logits[:, :1], [(0, 0), (1, 0)]))
        elif self.task == "regression":
            outputs = outputs._replace(logits=truth + 2 - margins)
        images = np.arange(1, len(labels) + 1, dtype=np.uint64) ** np.uint64(3)
        return Scored(Head(self.task, ["a", "b"], [0, 0], [1, 1]), outputs, images, (groups + 1).astype(np.uint64))


CASES = {
    "top-1, 300 images": Case("classification", 300),
    "top-1, 30 groups of 10": Case("classification", 30, 10),
    "top-1, 5 folds of 8 groups": Case("classification", 40, 10, folds=5),
    "top-1, 3 seeds": Case("classification", 100, 5, seeds=3, seed_spread=0.15),
    "mAP, 50 groups of 6": Case("multilabel", 50, 6),
    "MAE, 12 groups of 10": Case("regression", 12, 10),
}


def coverage(case: Case, trials: int) -> float:
    truth = case.true_difference()
    random = np.random.RandomState(1)
    hits = 0
    for _ in range(trials):
        first, second = case.draw(random)
        estimate = intervals.of_difference(first, second, MAIN_METRIC[case.task])
        hits += estimate.low <= truth <= estimate.high
    return hits / trials


def _fold(run: Scored, rows: np.ndarray) -> Scored:
    return Scored(run.head, take(run.outputs, rows), run.images[rows], run.groups[rows])


def _metric(run: Scored) -> float:
    main = MAIN_METRIC[run.head.task]
    totals = TASKS[run.head.task].totals(run.head, main.ranks_images)
    totals.add(totals.judge(run.outputs))
    totals.finish()
    return totals.metrics()[main.name]


if __name__ == "__main__":
    for name, each in CASES.items():
        print(f"{coverage(each, int(sys.argv[1]) if sys.argv[1:] else 400):7.1%}  {name}", flush=True)
