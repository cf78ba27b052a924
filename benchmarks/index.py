"""Opening a cached index of ImageNet's size, beside torchvision's ImageFolder. python -m benchmarks.index"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil
import torchvision

from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import open_or_build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_281_000)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as name:
        os.environ["HVDTRAIN_CACHE"] = f"{name}/cache"
        root = Path(name, "train")
        for label in range(1000):
            (folder := root / f"n{label:08d}").mkdir(parents=True)
            (first := folder / f"{folder.name}_0.JPEG").touch()
            for number in range(1, images // 1000):
                os.link(first, f"{folder}/{folder.name}_{number}.JPEG")
        for what in ("building", "opening"):
            began = time.perf_counter()
            index = open_or_build(Request(root))
            print(f"{what} the index of {len(index.labels):,} images: {time.perf_counter() - began:.2f} s")
        print(f"its size, mapped once a node: {index.path.stat().st_size / 1e6:.0f} MB")
        began, before = time.perf_counter(), psutil.Process().memory_info().rss
        listed = torchvision.datasets.ImageFolder(root)
        grown = (psutil.Process().memory_info().rss - before) / 1e6
        print(f"ImageFolder of {len(listed):,}, on every rank: {time.perf_counter() - began:.2f} s, {grown:.0f} MB")


if __name__ == "__main__":
    main()
