"""JPEGs to training batches on the GPU, beside the loader's processes. python -m benchmarks.decoding CLASS_FOLDERS"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

import torch
from torchvision.io import ImageReadMode, decode_jpeg

from benchmarks.harness import CORES, describe_machine, linked_copies
from benchmarks.loader import BATCH, SIDE, our_batches
from benchmarks.rounds import in_turn, print_table
from hvdtrain.data.augment.policies import crop_box
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.runtime.forkserver import start_forkserver

SECONDS = 2


def by_torchvision(files: list[Path], device: torch.device) -> Iterator[torch.Tensor]:
    """nvJPEG on a GPU, from bytes that are already in memory, with the loader's crops."""
    encoded = cycle(torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files)
    random = Random(0)
    while True:
        crops = []
        for image in decode_jpeg(list(islice(encoded, BATCH)), ImageReadMode.RGB, device=device):
            top, left, height, width = crop_box(image.shape[1], image.shape[2], 0.08, random)
            crop = image[None, :, top : top + height, left : left + width].float()
            crops.append(torch.nn.functional.interpolate(crop, (SIDE, SIDE), mode="bilinear", antialias=True))
        batch = torch.cat(crops)
        float(batch[-1, 0, 0, 0])  # waits for the device
        yield batch


def rate(make: Any) -> tuple[float]:
    batches = make()
    for _ in range(2):  # the first spell warms up
        began = perf_counter()
        count = 0
        while (seconds := perf_counter() - began) < SECONDS:
            next(batches)
            count += BATCH
    batches.close()
    return (count / seconds,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    start_forkserver(WORKER_MODULE)
    torch.set_num_threads(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    files = sorted(options.data.glob("*/*"))
    workers = max(1, CORES - 3)
    with tempfile.TemporaryDirectory() as name:
        os.environ["HVDTRAIN_CACHE"] = f"{name}/cache"
        index = open_or_build(Request(linked_copies(options.data, Path(name, "images"), -(-BATCH // len(files)))))
        makers = {
            f"the loader, {workers} processes": partial(our_batches, index, workers, 0),
            f"torchvision on {device}": partial(by_torchvision, files, device),
        }
        results = in_turn({label: partial(rate, make) for label, make in makers.items()}, options.rounds)
    print(f"{describe_machine()}\n")
    print_table(results, ["images/s"], "this / first")


if __name__ == "__main__":
    main()
