"""Opens a data set on every rank: from files, from a user's Python objects, or as synthetic images."""

import os
import zlib
from typing import Any

from hvdtrain.config import Config
from hvdtrain.config.schema import DATA_PATHS
from hvdtrain.data import sources, supplied
from hvdtrain.data.formats.reading import several_headings
from hvdtrain.data.index import Index
from hvdtrain.data.index_cache import NEW, Begun
from hvdtrain.data.shared_index import open_index
from hvdtrain.data.sources import Dataset, Noise, Wrapped
from hvdtrain.errors import JobError, UserError, missing_path
from hvdtrain.runtime.job import Job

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
