"""Opens the data on every rank: rank 0 finds and indexes it, and the others get the result."""

import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.schema import DATA_PATHS, DATA_READING
from hvdtrain.data import sources, supplied
from hvdtrain.data.augment.policies import Augmentation
from hvdtrain.data.augment.transform import Transform
from hvdtrain.data.downloads import cifar10, mnist
from hvdtrain.data.formats.reading import Request, several_headings
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun, index_dir, is_intact, open_or_build, store
from hvdtrain.data.loading import staging
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.reader import Reader
from hvdtrain.data.sources import Dataset, Noise, Wrapped
from hvdtrain.data.tools import report
from hvdtrain.errors import JobError, UserError, missing_path
from hvdtrain.models.card import Card
from hvdtrain.runtime.job import Job

MAX_WORKERS = 32
BUSY_THREADS = 3  # beside a GPU these spin: the step's, Horovod's, and NCCL's proxy
# Training samples, classes and channels.
SYNTHETIC = {"images": (1_281_167, 1000, 3), "mnist": (60_000, 10, 1), "cifar10": (50_000, 10, 3)}


def check_paths(config: Config, may_lack_training: bool = False) -> None:
    """Cheap, so that a mistyped path is refused before a run folder is made."""
    if config.synthetic:
        return
    for name in DATA_PATHS:
        if (path := getattr(config, name)) and not os.path.exists(path):
            raise missing_path(f"--{name.replace('_', '-')}", path)
    named = config.data_dir or config.train_dir or (may_lack_training and config.val_dir)
    if not named and (config.dataset == "images" or config.val_dir):
        raise UserError("Say where the data is: --data-dir, or --train-dir and --val-dir. Or try --synthetic.")


def open_dataset(
    job: Job,
    config: Config,
    train_data: Any = None,
    val_data: Any = None,
    begun: Begun = NEW,
    **reading: Any,
) -> Dataset:
    """The splits are as they were given, and nothing is held out yet. `reading` has further fields of the Request."""
    if train_data is not None:
        return _wrap(job, config, train_data, val_data)
    if config.synthetic:
        return synthetic(config)
    return of_index(open_index(job, config, begun, **reading))


def synthetic(config: Config) -> Dataset:
    samples, classes, channels = SYNTHETIC[config.dataset]
    source = Noise(max(*config.image_shape, config.val_side[1]), channels, classes)
    names = [str(number) for number in range(classes)]
    return Dataset(
        sources.SYNTHETIC,
        sources.SYNTHETIC,
        names,
        source,
        range(samples),
        range(min(config.global_batch_size, samples)),
    )


def of_index(index: Index) -> Dataset:
    return Dataset(
        name=index.facts["name"],
        fingerprint=index.facts["fingerprint"],
        classes=index.classes,
        source=index,
        train_rows=index.train_rows,
        val_rows=index.val_rows,
        train_labels=index.labels[: len(index.train_rows)],
        identities=index.identities,
        by_content=True,
        validates_on_test=index.facts["validates_on_test"],
        content=index.content,
        groups=index.arrays.get("groups", index.content[:0])[: len(index.labels)],
        likely_groups=dict(
            zip(index.facts.get("likely_groups", ()), index.arrays.get("likely_groups", ()), strict=True)
        ),
        extra_columns=index.facts.get("extra_columns", ()),
    )


def find_index(config: Config, tell: Any, on_progress: Any, begun: Begun = NEW, **reading: Any) -> Index:
    data_dir = config.data_dir
    if not (data_dir or config.train_dir or config.val_dir):
        sought = {"mnist": (mnist.locate, config.mnist_mirror), "cifar10": (cifar10.locate, config.cifar10_mirror)}
        locate, mirror = sought[config.dataset]
        data_dir = locate(config.offline, mirror, tell, lambda: on_progress(0))
    named = {name: getattr(config, name) for name in DATA_PATHS + DATA_READING}
    named["data_dir"] = data_dir
    index = open_or_build(Request(**named, **reading), on_progress, begun)
    for line in report.short_form(index, holds_out=bool(config.folds or config.val_holdout)):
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


def make_loader(job: Job, config: Config, dataset: Dataset, card: Card, transform: Transform | None = None) -> Loader:
    cores = job.topology.cores
    on_gpu = job.topology.device.type == "cuda"
    # On a CPU, decoding is about a hundredth of the work; on a GPU it is all that the cores have to do.
    free_cores = cores - min(BUSY_THREADS, cores // 2) if on_gpu else cores // 8
    useful = min(MAX_WORKERS, max(1, free_cores))
    processes = (useful if config.num_workers == "auto" else config.num_workers) if job.has_forkserver else 0
    loader = Loader(
        make_reader(config, dataset, card, transform),
        processes,
        useful,
        config.pin_memory and on_gpu,
        job.heartbeat.beat,
    )
    job.cleanup.callback(loader.close)
    return loader


def for_validation(card: Card) -> Augmentation:
    return Augmentation(
        resize_ratio=card.resize / card.crop,
        interpolation=card.interpolation,
        squash=card.squash,
        pad=card.pad,
        aspect=card.aspect,
        rounds_crop_down=card.rounds_crop_down,
    )


def make_reader(config: Config, dataset: Dataset, card: Card, transform: Transform | None = None) -> Reader:
    plain = for_validation(card)
    training = replace(
        plain,
        random_crop=config.random_crop,
        crop_min_area=config.crop_min_area,
        flip=config.flip,
        alternate_flip=config.alternate_flip,
        shift=config.shift,
        trivial_augment=config.trivial_augment,
        rand_augment=config.rand_augment,
        transform=transform,
        random_erasing=config.random_erasing,
        erase_colour=tuple(round(255 * mean) for mean in card.mean),
    )
    return Reader(dataset.source, dataset.train_rows, config.seed, plain if config.synthetic else training, plain)


def _wrap(job: Job, config: Config, train_data: Any, val_data: Any) -> Dataset:
    def on_progress(images: int) -> None:
        job.heartbeat.beat()
        job.console.busy(f"Looking for duplicates: {images:,} images so far")

    splits = [train_data] if val_data is None else [train_data, val_data]
    extra_keys = several_headings(config.extra_columns or "")
    source = job.world.on_each(
        lambda: Wrapped(train_data, val_data, job.has_forkserver, config.task, extra_keys), "wrap"
    )
    if num_targets := source.labelling.num_targets:
        job.world.on_each(lambda: source.read_targets(job.heartbeat.beat), "labels")
        labels = source.labels[: len(train_data)]
    else:
        labels = job.world.on_each(lambda: supplied.labels(train_data, job.heartbeat.beat), "labels")
    classes = supplied.classes(train_data, num_targets or int(labels.max()) + 1)
    if num_targets not in (0, len(classes)):
        raise JobError(f"The data set names {len(classes)} classes, but a label has {num_targets} numbers.")
    with job.heartbeat.doing("indexing"):
        known, by_content = job.world.on_root(lambda: supplied.identify(splits, on_progress), "identities")
    return Dataset(
        name=type(train_data).__name__,
        fingerprint=f"{zlib.crc32(labels.tobytes() + source.targets[: len(labels)].tobytes()):08x}",
        classes=classes,
        source=source,
        train_rows=range(len(labels)),
        val_rows=range(len(labels), sum(map(len, splits))),
        train_labels=labels,
        identities=known,
        by_content=by_content,
        content=known if by_content else known[:0],
        extra_columns=extra_keys,
    )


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
