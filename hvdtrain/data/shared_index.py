"""Gets the index to every rank: rank 0 finds or builds it, and each node checks that it can read the images."""

import os
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.schema import DATA_PATHS, DATA_READING
from hvdtrain.data.downloads import cifar10, mnist
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun, index_dir, is_intact, open_or_build, store
from hvdtrain.data.loading import staging
from hvdtrain.data.tools import report
from hvdtrain.errors import UserError
from hvdtrain.runtime.job import Job


def find_index(config: Config, tell: Any, on_progress: Any, begun: Begun = NEW, **reading: Any) -> Index:
    data_dir = config.data_dir
    if not (data_dir or config.train_dir or config.val_dir):
        sought = {"mnist": (mnist.locate, config.mnist_mirror), "cifar10": (cifar10.locate, config.cifar10_mirror)}
        locate, mirror = sought[config.dataset]
        data_dir = locate(config.offline, mirror, tell, lambda: on_progress(0))
    named = {name: getattr(config, name) for name in DATA_PATHS + DATA_READING}
    named["data_dir"] = data_dir
    index = open_or_build(Request(**named, **reading), on_progress, begun)
    for line in report.short_form(index):
        tell(line)
    return index


def open_index(job: Job, config: Config, begun: Begun = NEW, **reading: Any) -> Index:
    def on_progress(files: int) -> None:
        job.heartbeat.beat()
        job.console.busy(f"Indexing the data: {files:,} files so far")

    with job.heartbeat.doing("indexing"):
        path = job.world.on_root(
            lambda: find_index(config, job.console.say, on_progress, begun, **reading).path, "index"
        )
        index = Index(reach_every_node(job, path))
    if index.pixels is None:
        job.world.on_each(lambda: _check_mounted(index), "mounted")
        if config.stage_dir:
            return _stage(job, index, config.stage_dir)
    return index


def reach_every_node(job: Job, path: Path) -> Path:
    """Where a node cannot see rank 0's cache, its first rank stores a copy in its own."""
    world = job.world
    leads = _is_first_on_node(job)
    own = index_dir() / path.name
    lacks = not world.is_root and not path.exists() and not (own.exists() and is_intact(own))
    if any(world.gather(lacks, "index.lacks")):
        content = world.broadcast(path.read_bytes() if world.is_root else b"", "index.content")
        world.on_each(lambda: lacks and leads and store(path.name, content), "index.stored")
        # Ranks of one host may still not share a cache, each in a container of its own.
        world.on_each(lambda: lacks and not own.exists() and store(path.name, content), "index.stored.again")
    return path if path.exists() else own


def _is_first_on_node(job: Job) -> bool:
    return job.topology.neighbours[0] == job.world.rank


def _check_mounted(index: Index) -> None:
    if not os.path.exists(first := index.facts["containers"][0]):
        raise UserError(f"{first} is not there. The data must be mounted at the same path on every node.")


def _stage(job: Job, index: Index, stage_dir: Path) -> Index:
    def on_progress() -> None:
        job.heartbeat.beat()
        job.console.busy(f"Staging the data in {stage_dir}")

    leads = _is_first_on_node(job)
    with job.heartbeat.doing("staging"):
        job.world.on_each(lambda: staging.stage(index, stage_dir, on_progress) if leads else None, "staged")
    folder = staging.staged_folder(stage_dir)
    job.console.say(f"The data is staged in {folder} on each node.")
    return Index(index.path, folder)
