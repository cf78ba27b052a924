"""Flips 5% of the labels of a part of a data set, and counts how many `evaluate --suspects` finds.

python -m benchmarks.wrong_labels CLASS_FOLDERS [flags of train.py]
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from scipy.special import softmax

from benchmarks.harness import execute
from hvdtrain.evaluation.scored import Scored

IMAGES_A_CLASS = 300
FLIPPED_FRACTION = 0.05
FOLDS = 3
HVDTRAIN = [sys.executable, "-m", "hvdtrain"]


def write_table(folders: Path, table: Path) -> set[str]:
    """Returns the images whose labels are flipped, each to another class at random."""
    classes = sorted(folder.name for folder in folders.iterdir())
    labels = {str(file): name for name in classes for file in sorted((folders / name).iterdir())[:IMAGES_A_CLASS]}
    random = np.random.RandomState(0)
    flipped = random.choice(list(labels), round(FLIPPED_FRACTION * len(labels)), replace=False).tolist()
    for path in flipped:
        labels[path] = random.choice([name for name in classes if name != labels[path]])
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *labels.items()])
    return set(flipped)


def paths_in(table: Path) -> list[str]:
    with table.open(newline="") as file:
        return [row["path"] for row in csv.DictReader(file)]


def main(folders: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        table, runs, suspects, predictions = (Path(scratch, name) for name in ("t.csv", "runs", "s.csv", "p.csv"))
        flipped = write_table(Path(folders).absolute(), table)
        execute([*HVDTRAIN, "train", *flags, f"--train-dir={table}", f"--folds={FOLDS}", f"--run-dir={runs}"])
        execute([*HVDTRAIN, "evaluate", str(runs), f"--suspects={suspects}", f"--predictions={predictions}"])
        outputs = Scored.pooled([Scored.load(file) for file in sorted(runs.glob("*/evaluations/*.npz"))]).outputs
        paths = np.array(paths_in(predictions))
        ours = paths_in(suspects)
    by_cleanlab = find_label_issues(outputs.labels, softmax(outputs.logits.astype(float), 1), n_jobs=1)
    is_contradicted = outputs.logits.argmax(1) != outputs.labels
    lists = {
        "--suspects": ours,
        "its first 50": ours[:50],
        "cleanlab, called by itself": paths[by_cleanlab].tolist(),
        "every label that the model contradicts": paths[is_contradicted].tolist(),
    }
    print(
        f"{len(flipped)} of {len(paths):,} labels are flipped.\n\n| | Listed | Precision | Recall |\n|---|---|---|---|"
    )
    for name, listed in lists.items():
        hits = len(flipped.intersection(listed))
        print(f"| {name} | {len(listed)} | {hits / len(listed):.1%} | {hits / len(flipped):.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
