"""CPU time to open an index of ImageNet's size, beside torchvision's ImageFolder. python -m benchmarks.index"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torchvision

from hvdtrain.config import Config
from hvdtrain.data.datasets import of_index
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import NEW, Begun, open_or_build
from hvdtrain.data.loading.decoding import JPEG_END
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits import choosing, leakage
from hvdtrain.models.card import Card

IMAGE_BYTES = 110_000
VAL_SHARE = 50_000 / 1_281_167


def leak_checks(dataset: Dataset) -> dict[str, str]:
    """All that a start does with the identities: holds out, records them in the card, and counts the overlap."""
    rows = len(dataset.train_labels)
    split = round(rows * (1 - VAL_SHARE))
    published = replace(
        dataset, train_rows=range(split), val_rows=range(split, rows), train_labels=dataset.train_labels[:split]
    )
    cases = {"with a validation split": (published, 0), "holding out 10%": (dataset, 0), "or 50,000": (dataset, 50_000)}
    results = {}
    for what, (data, val_holdout) in cases.items():
        config = Config(val_holdout=min(val_holdout, rows // 2))
        began = time.process_time()
        data = choosing.for_training(data, config)
        leakage.find(leakage.record(Card("", data.classes, 3, 224, 256, 224, [0], [1]), data, None), data)
        results[what] = f"{time.process_time() - began:.2f} s"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_281_000)
    parser.add_argument("--classes", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["HVDTRAIN_CACHE"] = f"{name}/cache"
        root = Path(name, "train")
        for label in range(options.classes):
            (folder := root / f"n{label:08d}").mkdir(parents=True)
            (first := folder / f"{folder.name}_0.JPEG").write_bytes(os.urandom(IMAGE_BYTES) + JPEG_END)
            for number in range(1, options.images // options.classes):
                os.link(first, f"{folder}/{folder.name}_{number}.JPEG")
        for what, begun in {"building": NEW, "for a new run": NEW, "for a resume": Begun(suspects=[])}.items():
            began = time.process_time()
            index = open_or_build(Request(root), begun=begun)
            print(f"the index of {len(index.labels):,} images, {what}: {time.process_time() - began:.2f} s")
        # The files of a class are links to one, to spare the disk. The check is timed on as many distinct images.
        distinct = np.random.default_rng(0).integers(0, 2**64, len(index.labels), np.uint64)
        for what, seconds in leak_checks(replace(of_index(index), identities=distinct)).items():
            print(f"the leak check, {what}: {seconds}")
        print(f"its size, mapped once a node: {index.path.stat().st_size / 1e6:.0f} MB")
        began = time.process_time()
        before = psutil.Process().memory_info().rss
        listed = torchvision.datasets.ImageFolder(root)
        grown = (psutil.Process().memory_info().rss - before) / 1e6
        print(f"ImageFolder of {len(listed):,}, on every rank: {time.process_time() - began:.2f} s, {grown:.0f} MB")


if __name__ == "__main__":
    main()
