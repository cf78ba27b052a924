"""One small table from which every task can be learnt. Each channel is lit or not, and a patient has five images."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = ("red", "green", "blue")
LABEL_FLAGS = {
    "classification": ["--label-column", "brightest"],
    "soft": ["--label-column", "p_red,p_green,p_blue"],
    "multilabel": ["--task", "multilabel", "--label-column", "red,green,blue"],
    "regression": ["--task", "regression", "--label-column", "grams,microns"],
}
MAIN_METRIC = {"classification": "val_top1", "soft": "val_top1", "multilabel": "val_map", "regression": "val_mae"}


def write_table(folder, images=120, test_images=20):
    random = np.random.RandomState(0)
    rows = []
    (folder / "images").mkdir(parents=True)
    for number in range(images + test_images):
        is_lit = random.rand(3) < 0.5
        levels = 40 + 130 * is_lit + random.permutation(3) * 20
        pixels = levels + random.randint(0, 30, (20, 28, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"images/{number:03d}.png")
        soft = np.exp(levels / 20) / np.exp(levels / 20).sum()
        row = {
            "path": f"images/{number:03d}.png",
            "split": "train" if number < images else "test",
            "patient": f"p{number // 5}",
            "brightest": COLOURS[levels.argmax()],
            "tags": "|".join(np.array(COLOURS)[is_lit]) or "[]",
            **dict(zip(COLOURS, is_lit.astype(int), strict=True)),
            **{f"p_{name}": f"{value:.3f}" for name, value in zip(COLOURS, soft, strict=True)},
            "grams": 5000 + 10 * levels[0],
            "microns": f"{levels[1] * 1e-5:.6f}",
            "weight": number % 3,
        }
        rows.append(row | ({"green": "", "microns": ""} if number % 7 == 0 else {}))
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "table.csv"


def rows_of(table):
    with Path(table).open(newline="") as file:
        return list(csv.DictReader(file))


def data_flags(table, task):
    return ["--data-dir", table, *LABEL_FLAGS[task], "--group-column", "patient"]


def train_flags(table, task):
    """Five steps an epoch or so, of a convolutional model with BatchNorm and dropout."""
    model = ["--model", "tests.support.models:convolutional", "--image-size", 16, "--no-random-crop"]
    recipe = ["--optimizer", "adamw", "--lr", 0.02, "--global-batch-size", 16, "--micro-batch-size", 8, "--epochs", 6]
    return [*data_flags(table, task), *model, *recipe]
