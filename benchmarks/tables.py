"""Memory and CPU time to index a table, beside csv.reader into a list. python -m benchmarks.tables"""

import argparse
import csv
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from hvdtrain.data.formats.cells import MAX_TABLE_BYTES
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index_cache import open_or_build
from hvdtrain.errors import UserError

CLASSES = 21_000


def index(table: Path) -> str:
    try:
        return f"{len(open_or_build(Request(table.parent)).labels):,} rows"
    except UserError as error:
        return f"refused ({str(error).removeprefix(str(table)).strip()[:40]}...)"


def plain_list(table: Path) -> str:
    with table.open(newline="") as file:
        return f"{len(list(csv.reader(file))) - 1:,} rows"


def measure(work: Callable[[Path], str], table: Path) -> str:
    before = psutil.Process().memory_info().rss
    began = time.process_time()
    outcome = work(table)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return f"{time.process_time() - began:.1f} s of CPU, {grown / table.stat().st_size:.1f} times its size; {outcome}"


def report(what: str, work: Callable[[Path], str], table: Path) -> None:
    with ProcessPoolExecutor(1, get_context("fork")) as fresh:  # so that each has a peak of its own
        print(f"{what}: {fresh.submit(measure, work, table).result()}", flush=True)


def write_data(table: Path, rows: int, folders: int) -> None:
    """Each row has a file of its own, which is empty."""
    with table.open("w") as file:
        file.write("path,label\n")
        for number in range(folders):
            (folder := table.parent / f"images/n{number:08d}").mkdir(parents=True)
            for row in range(number, rows, folders):
                name = f"{folder.name}_{row // folders}.JPEG"
                os.mknod(folder / name)
                file.write(f"images/{folder.name}/{name},n{row % CLASSES:08d}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_281_000)
    parser.add_argument("--folders", type=int, default=1000, help="that the images lie in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["HVDTRAIN_CACHE"] = f"{name}/cache"
        (table := Path(name, "data/train.csv")).parent.mkdir()
        write_data(table, options.rows, options.folders)
        print(f"a table of {table.stat().st_size / 1e6:.0f} MB and {min(options.rows, CLASSES):,} classes")
        report("csv.reader into a list", plain_list, table)
        report("indexing it", index, table)
        with table.open("a") as file:
            file.write("images/n00000000/n00000000_0.JPEG,N00000000\n")
        report("with one label in another letter case", index, table)
        os.truncate(table, MAX_TABLE_BYTES + 1)
        report("past the limit", index, table)


if __name__ == "__main__":
    main()
