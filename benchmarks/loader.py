"""JPEGs to 224 px training batches, beside torchvision. python -m benchmarks.loader CLASS_FOLDERS"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.harness import CORES, linked_copies
from benchmarks.peer import image_folder
from benchmarks.rounds import add_rounds_option, in_turn, print_table
from hvdtrain.data.augment.policies import Augmentation
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.data.loading import WORKER_MODULE, decoding
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.plan import StepPlan
from hvdtrain.data.loading.reader import Reader
from hvdtrain.data.tools.packing import Packing, pack
from hvdtrain.runtime.allocator import keep_freed_memory
from hvdtrain.runtime.forkserver import start_forkserver

GROUP_IMAGES = (100, 1500)  # the latter make 160 MiB
BATCH = 32
SIDE = 224
WARMUP = 4 * CORES
TIMED = 20 * CORES
LAUNCHES = 2000
CROPS = Augmentation(1, random_crop=True, flip=True), Augmentation(1)


@dataclass(frozen=True)
class PillowReader(Reader):
    """Takes simplejpeg away from the worker that it arrives in."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        decoding.simplejpeg = None
        self.__dict__.update(state)


def delay_opens(folder: Path) -> None:
    """In processes started from now on, opening a file under a folder named `distant` takes 5 ms."""
    library = folder / "slow_open.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_open.c"), "-ldl"], check=True
    )
    os.environ["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}"


def our_batches(index: Index, processes: int, threads: int, kind: type[Reader] = Reader) -> Iterator[Any]:
    loader = Loader(kind(index, index.train_rows, 0, *CROPS), processes, threads)
    plan = StepPlan(index.train_rows, BATCH, seed=0)
    try:
        yield from loader.batches(plan.request(step, slice(0, plan.global_batch_size), SIDE) for step in count())
    finally:
        loader.close()


def torchvision_batches(folder: Path) -> Iterator[Any]:
    data = image_folder(str(folder), SIDE)
    yield from torch.utils.data.DataLoader(
        data, BATCH, shuffle=True, num_workers=CORES, multiprocessing_context="forkserver"
    )


def as_parquet(index: Index, folder: Path, group_images: int) -> Index:
    """The same JPEGs in a shuffled order, with pyarrow's defaults: Snappy, and a dictionary."""
    import pyarrow.parquet  # which the offline kit lacks

    folder.mkdir()
    rows = np.random.RandomState(0).permutation(len(index.labels))
    for number, part in enumerate(np.array_split(rows, max(1, len(rows) // max(1000, group_images)))):
        # A dictionary would hold an image once for all its copies, so each gets a comment of its own.
        jpegs = [bytes(index.load(row)[0]) for row in part]
        jpegs = [jpeg[:2] + b"\xff\xfe\0\x0a" + b"%08d" % row + jpeg[2:] for row, jpeg in zip(part, jpegs, strict=True)]
        table = pyarrow.table({"image": [{"bytes": jpeg} for jpeg in jpegs], "label": index.labels[part]})
        pyarrow.parquet.write_table(table, folder / f"train-{number:05}.parquet", row_group_size=group_images)
    began = time.perf_counter()
    made = open_or_build(Request(folder))
    print(f"Indexing {len(rows):,} images in Parquet took {time.perf_counter() - began:.1f} s.")
    return made


def rate(make: Any, timed: int = TIMED) -> tuple[float]:
    batches = make()
    for _ in islice(batches, WARMUP):
        pass
    began = time.perf_counter()
    for _ in islice(batches, timed):
        pass
    seconds = time.perf_counter() - began
    batches.close()
    return (timed * BATCH / seconds,)


def stand_in_step(make: Any) -> tuple[float]:
    """Milliseconds for many short calls that each release the GIL, as kernel launches do, while a loader runs."""
    tensor = torch.zeros(16)
    times = []
    batches = make()
    for _ in islice(batches, WARMUP + TIMED // 2):
        began = time.perf_counter()
        for _ in range(LAUNCHES):
            tensor.add_(1)
        times.append(time.perf_counter() - began)
    batches.close()
    return (1e3 * sum(times[WARMUP:]) / (TIMED // 2),)


def growth(make: Any) -> str:
    batches = make()
    marks = []
    for _ in range(2):
        for _ in islice(batches, 2 * TIMED):
            pass
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(each.memory_info().rss for each in family)
        files = sum(each.num_fds() for each in family)
        marks.append(f"{memory / 2**20:.0f} MiB and {files} open files")
    batches.close()
    return f"After {2 * TIMED * BATCH:,} images: {marks[0]}. After twice as many: {marks[1]}."


def compare(contestants: dict[str, Any], unit: str, rounds: int | None) -> None:
    print_table(in_turn(contestants, rounds), [unit], "this / first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    add_rounds_option(parser)
    parser.add_argument("--originals-only", action="store_true", help="only torchvision and the worker processes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory(True)  # as in training
    with tempfile.TemporaryDirectory() as name:
        os.environ["HVDTRAIN_CACHE"] = f"{name}/cache"
        delay_opens(Path(name))
        start_forkserver(WORKER_MODULE)
        copies = -(-(WARMUP + TIMED + 8) * BATCH // len(list(options.data.glob("*/*"))))
        folder = linked_copies(options.data, Path(name, "images"), copies)
        originals = open_or_build(Request(folder))
        packing = Packing(shorter_side=256, quality=90, shard_images=2000, threads=CORES)
        pack(open_or_build(Request(options.data.absolute())), Path(name, "packed"), packing, int)
        packed = open_or_build(Request(Path(name, "packed")))
        makers = {"torchvision": partial(torchvision_batches, folder)}
        for label, index in (("original JPEGs", originals), ("packed at 256 px", packed)):
            makers[f"{label}, processes"] = partial(our_batches, index, CORES, 0)
            makers[f"{label}, threads"] = partial(our_batches, index, 0, CORES)
        makers["original JPEGs, processes, Pillow"] = partial(our_batches, originals, CORES, 0, PillowReader)
        for images in GROUP_IMAGES if find_spec("pyarrow") else ():
            hub = as_parquet(originals, Path(name, f"hub-{images}"), images)
            makers[f"Parquet, {images} a row group, processes"] = partial(our_batches, hub, CORES, 0)
        print(f"{CORES} cores, {decoding.JPEG_DECODER}\n")
        if options.originals_only:
            makers = dict(islice(makers.items(), 2))
        compare({label: partial(rate, make) for label, make in makers.items()}, "images/s", options.rounds)
        if options.originals_only:
            return

        distant = open_or_build(Request(linked_copies(options.data, Path(name, "distant"), copies)))
        latencies = {"no latency": originals, "5 ms on each open": distant}
        print("\nOriginal JPEGs, 2 processes:\n")
        compare(
            {label: partial(rate, partial(our_batches, index, 2, 0), 40) for label, index in latencies.items()},
            "images/s",
            options.rounds,
        )

        spare = max(1, CORES - 1)
        feeders = {
            "no loader": lambda: (None for _ in count()),
            "processes": partial(our_batches, originals, spare, 0),
            "threads": partial(our_batches, originals, 0, spare),
        }
        print(f"\nA stand-in step of {LAUNCHES} calls, fed by:\n")
        compare({label: partial(stand_in_step, make) for label, make in feeders.items()}, "ms", options.rounds)
        print("\n" + growth(makers["original JPEGs, processes"]))


if __name__ == "__main__":
    main()
