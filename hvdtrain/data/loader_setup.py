"""Makes the loader of a run or an evaluation from its settings."""

from dataclasses import replace

from hvdtrain.config import Config
from hvdtrain.data.augment.policies import Augmentation
from hvdtrain.data.augment.transform import Transform
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.reader import Reader
from hvdtrain.data.sources import Dataset
from hvdtrain.models.card import Card
from hvdtrain.runtime.job import Job

MAX_WORKERS = 32
BUSY_THREADS = 3  # beside a GPU these spin: the step's, Horovod's, and NCCL's proxy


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
