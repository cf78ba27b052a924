"""Weights put to use: their model, its preprocessing and its classes, and all that had to be assumed for them."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import read_text
from hvdtrain.migrations.run_folder import best_weights_file
from hvdtrain.models import behaviour, building, class_names, fitting, model_names, pretrained
from hvdtrain.models.card import IMAGENET, Card, for_channels, step_of
from hvdtrain.models.trial import Trial
from hvdtrain.models.weights import Pretrained
from hvdtrain.runs import history
from hvdtrain.runtime import devices
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.checks import idle_gpus
from hvdtrain.runtime.state import checkpoints
from hvdtrain.tasks.metric import LATEST
from hvdtrain.tasks.tta import VIEWS

IMAGENET_CLASSES = 1000
COMMON_SIDES = (224, 256)  # at which named models of that crop are scored, so that they compare
MICRO_BATCH_SIZE = 32
MAX_CLASS_LIST_BYTES = 2**24
SIDES = {"image_size", "val_image_size", "val_resize"}


@dataclass(frozen=True)
class Classifier:
    model: nn.Module
    card: Card
    names_classes: bool  # if not, the card's classes are the numbers of the outputs
    notes: list[str]  # what a result rests on; warnings begin with WARNING
    channels_last: bool  # whether that was asked for, and the model can take it


def load_on_ranks(job: Job, config: Config, name: str, classes: Path | None) -> tuple[Pretrained, Classifier]:
    world = job.world
    device = job.topology.device
    source = world.on_root(lambda: pretrained.fetch(name, config.model, config.offline, to_score=True), "weights")
    torch.set_num_threads(config.asked_threads or job.topology.cores)
    devices.configure(job.options, config.precision, world, job.topology)
    return source, world.on_each(lambda: load(source, config, device, classes), "model")


def micro_batch_size(config: Config) -> int:
    return config.val_batch_size or (MICRO_BATCH_SIZE if config.batch_size == "auto" else config.batch_size)


def load(source: Pretrained, config: Config, device: torch.device, classes: Path | None = None) -> Classifier:
    card, notes = _card(source, config)
    if source.card and not config.accept_changed_code:
        as_asked = replace(source.card, model=card.model, model_options=card.model_options)
        behaviour.check_unchanged(as_asked, source.origin)
    names = read_classes(classes, source.classes) if classes else source.classes
    # Only the model tells which of the tensors is the head.
    outputs = len(source.classes) if source.classes else fitting.count_outputs(building.build(card, Config()), source)
    if outputs == 1 and not source.card:  # a sigmoid, which decides between two classes
        outputs = 2
        if names and len(names) == 1:
            names = [f"not {names[0]}", names[0]]
    if names and outputs not in (None, len(names)):
        raise UserError(f"{source.origin} has {outputs} classes, but --classes {classes} names {len(names)}.")
    if not names and outputs == IMAGENET_CLASSES:
        names = class_names.imagenet_synsets()
        notes.append("The weights name no classes, so ImageNet's 1,000 are assumed. If that is wrong, pass --classes.")
    card = replace(card, classes=names or [str(number) for number in range(outputs or IMAGENET_CLASSES)])
    build = partial(building.build, card, Config(seed=card.seed))  # it may draw numbers that are not saved
    model = build()
    kept_head, fitted = fitting.load_into(model, replace(source, classes=None), card)
    if not kept_head:
        raise UserError(
            f"{source.origin} has no head that fits {card.model} with {len(card.classes)} classes. "
            "Build the model with its own head, and pass --model package.module:factory."
        )
    notes += _assumed_preprocessing(source, config, card)
    channels_last = Trial(build, card, device, config.precision).check_fit(config.channels_last, trains=False)
    notes = [*source.describe(), *which_weights(source), *fitted, *notes]
    if device.type == "cpu":
        notes += [f"WARNING: {finding}" for finding in idle_gpus(config.runtime)]
    building.place(model, device, channels_last).eval()
    return Classifier(model, card, bool(names), notes, channels_last)


def run_of(source: Pretrained) -> RunFolder | None:
    """The run whose folder holds these weights, if there is one."""
    return RunFolder.holding(Path(source.origin)) if source.card else None


def which_weights(source: Pretrained) -> list[str]:
    """A run folder stands for its latest weights, so this says where its best are."""
    run = run_of(source)
    best = best_weights_file(run) if run else None
    if not run or not best:
        return []
    step = step_of(best) if best == run.best_weights else checkpoints.step_of(best)
    metric = history.best_by(run)
    if metric == LATEST:
        return []
    if step is None:
        return [f"The run's best by {metric} cannot be read from {best}. Each checkpoint has them, as FILE#best."]
    if step == source.step:
        return [f"They are the run's best by {metric}."]
    return [f"The run's best by {metric} are those of step {step}. To take them, name {run.best_weights}."]


def read_classes(path: Path, own: list[str] | None) -> list[str]:
    """A list with a name a line; or a folder's folders, in the weights' `own` order or else in ImageFolder's."""
    if not path.exists():
        raise missing_path("--classes", path)
    if path.is_dir():
        names = sorted(entry.name for entry in os.scandir(path) if entry.is_dir())
    else:
        names = [line.strip() for line in read_text(path, MAX_CLASS_LIST_BYTES).split("\n") if line.strip()]
    if not names:
        raise UserError(f"--classes {path} names no class. Give a file with a name on each line, or a training folder.")
    names = class_names.in_order(names)
    return own if own and path.is_dir() and set(own) == set(names) else names


def _card(source: Pretrained, config: Config) -> tuple[Card, list[str]]:
    """The user's flags override what the weights record, which overrides ImageNet's usual preprocessing."""
    if not (model := source.model_for(config.model)):
        raise UserError(f"{source.origin} does not say which model it is. Name it with --model, such as resnet50.")
    model = model_names.full_name(model)
    given = _given(source, config)
    statistics = (config.mean, config.std) if "mean" in given else (source.mean, source.std)
    if (flags := _unknown_preprocessing(source, config)) and source.card:
        raise UserError(
            f"{source.origin} was trained on float tensors, so only the script that made them knows how an image is "
            f"prepared. Say it with {flags}; --val-resize gives a resize before the crop."
        )
    mean, std = (list(values or usual) for values, usual in zip(statistics, IMAGENET, strict=True))
    follows_weights = model_names.follows_its_weights(model)
    is_common = source.by_name and source.sides and source.sides[0] == COMMON_SIDES[0] and not follows_weights
    crop, resize = _sides(COMMON_SIDES if is_common else source.sides, config, given, follows_weights)
    options = source.options_for(model) | config.model_options
    card = source.card
    if not card:
        channels = model_names.library_channels(model, options) if model_names.is_from_library(model) else 3
        mean = for_channels(mean, channels)
        std = for_channels(std, channels)
        card = Card(model, ["0", "1"], channels, crop, resize, crop, mean, std)
    card = replace(card, model=model, model_options=options, resize=resize, crop=crop, mean=mean, std=std)
    if (crop, resize) == source.sides or follows_weights:
        card = replace(card, interpolation=source.interpolation or card.interpolation, squash=source.squash)
    if config.interpolation and "interpolation" in given:
        card = replace(card, interpolation=config.interpolation)
    if config.blur_pool and "blur_pool" in given:
        card = replace(card, blur_pool=config.blur_pool)
    if "image_size" in given:
        card = replace(card, aspect=config.aspect)
    if source.card and (source.card.pad or source.card.squash) and source.card.resize == source.card.crop:
        card = replace(card, resize=card.resize if "val_resize" in given else crop)  # it keeps the whole image
    card = card.with_resize_mode(config.resize_mode if "resize_mode" in given else None)
    if "test_views" in given:
        card = replace(card, test_views=config.test_views)
    notes = [f"Images: {card.preprocessing}."]
    if (views := len(VIEWS[card.test_views])) > 1:
        notes.append(f"The logits are averaged over {views} views of each image: --test-views {card.test_views}.")
    if source.sides and (crop, resize) != source.sides:
        notes.append(f"The weights' own sizes are --image-size {source.sides[0]} --val-resize {source.sides[1]}.")
    return card, notes


def _given(source: Pretrained, config: Config) -> set[str]:
    """The settings that the user chose. A run's own config file is not such a choice."""
    return set(config.origin.overrides) | (set() if source.card else set(config.origin.written))


def _unknown_preprocessing(source: Pretrained, config: Config) -> str:
    """The flags for what neither the weights nor the user say."""
    given = _given(source, config)
    mean = config.mean if "mean" in given else source.mean
    unknown = {"--mean and --std": not mean, "--image-size": not (source.sides or given & SIDES)}
    return ", and ".join(flag for flag, is_unknown in unknown.items() if is_unknown)


def _assumed_preprocessing(source: Pretrained, config: Config, card: Card) -> list[str]:
    """Only torchvision's networks with ImageNet's 1,000 outputs are all but sure to have had ImageNet's."""
    if not (flags := _unknown_preprocessing(source, config)):
        return []
    if model_names.is_torchvision(card.model) and len(card.classes) == IMAGENET_CLASSES:
        return [f"The weights do not record all of that, so some is assumed. If it is wrong, pass {flags}."]
    cause = f"{source.origin} does not say how its images were prepared, and a guess would give wrong results."
    if source.departure:
        cause = f"The images of {source.origin} cannot be prepared as in its own library. {source.departure}"
    raise UserError(
        f"{cause} Say it with {flags}. "
        "ImageNet's are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --image-size 224."
    )


def _sides(known: tuple[int, int] | None, config: Config, given: set[str], keeps_ratio: bool) -> tuple[int, int]:
    """The crop and the resize. Where the user gives only one, the weights' own fills in the other."""
    if known and not given & SIDES:
        return known
    if not known or ("image_size" in config.origin.written and not keeps_ratio) or not config.random_crop:
        return config.val_side
    crop = config.val_image_size or (config.image_height if "image_size" in given else known[0])
    return crop, max(crop, config.val_resize or round(crop * known[1] / known[0]))
