"""Settles what the model is and how its input is prepared, from the config, the data and any pretrained weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.config import Config
from hvdtrain.config.tasks import REGRESSION, TaskName
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import JobError
from hvdtrain.models.card import IMAGENET, Card, for_channels
from hvdtrain.models.model_names import OWN_MODEL, follows_its_weights, full_name, is_from_library, library_channels
from hvdtrain.models.weights import BACKBONE, Pretrained

DEFAULT_MODEL = "resnet50"
GREY = ([0.449], [0.226])


def make_card(config: Config, dataset: Dataset, pretrained: Pretrained | None, own_model: bool) -> Card:
    named = (pretrained.model_for(config.model) if pretrained else config.model) or DEFAULT_MODEL
    model = OWN_MODEL if own_model else full_name(named)
    inherited = pretrained.options_for(model) if pretrained and not own_model else {}
    options = inherited | config.model_options
    channels = _channels(model, options, dataset)
    mean, std = IMAGENET if channels == 3 else GREY
    if config.mean and config.std:
        mean = list(config.mean)
        std = list(config.std)
    elif pretrained and pretrained.mean and pretrained.std:
        mean = list(pretrained.mean)
        std = list(pretrained.std)
        if is_from_library(model):
            mean = for_channels(mean, channels)
            std = for_channels(std, channels)
    if pretrained and pretrained.card:
        channels = pretrained.card.channels
    channels = max(channels, len(mean))
    _check_channels(dataset, channels, len(mean))
    crop, resize = config.val_side
    side = 0 if dataset.source.ready_shape else config.image_height  # ready tensors have their own
    card = Card(
        model=model,
        model_options=options,
        classes=dataset.classes,
        channels=channels,
        image_size=side,
        aspect=config.aspect,
        resize=resize,
        crop=crop,
        mean=mean,
        std=std,
        test_views=config.test_views,
        trained_on=dataset.fingerprint,
        val_holdout=config.val_holdout,
        seed=config.seed,
        split_seed=config.seed_of_split,
        folds=config.folds or 0,
        fold=config.fold or 0,
    )
    card = _with_task(card, config.task, dataset)
    card = with_tensor_shape(card, dataset)
    if pretrained and pretrained.card:
        card = replace(card, blur_pool=pretrained.card.blur_pool)
    if pretrained and (pretrained.card or follows_its_weights(model)):
        card = replace(card, interpolation=pretrained.interpolation or card.interpolation)
    if pretrained and follows_its_weights(model) and card.prepares_images:
        card = _with_own_sizes(card, config, pretrained)
    card = card.with_resize_mode(config.resize_mode)
    return replace(
        card, interpolation=config.interpolation or card.interpolation, blur_pool=config.blur_pool or card.blur_pool
    )


def _with_task(card: Card, task: TaskName, dataset: Dataset) -> Card:
    """Targets that are numbers are standardised, by the training images alone."""
    if task != REGRESSION:
        return replace(card, task=task)
    values = dataset.source.targets[np.asarray(dataset.train_rows)]
    for name, column in zip(dataset.classes, values.T, strict=True):
        if len(np.unique(column[~np.isnan(column)])) < 2:
            raise JobError(f"The target {name!r} is the same for all training images. Leave it out of --label-column.")
    return replace(
        card, task=task, target_mean=np.nanmean(values, 0).tolist(), target_std=np.nanstd(values, 0).tolist()
    )


def _check_channels(dataset: Dataset, of_model: int, of_mean: int) -> None:
    """Grey and RGB turn into each other. Other channels must reach the model as they are."""
    channels = dataset.source.channels
    if not dataset.source.ready_shape and channels not in (1, 3) and not channels == of_model == of_mean:
        raise JobError(
            f"The data set's images have {channels} channels, and are neither grey nor RGB. Convert them; or give a "
            f"model of your own, with {channels} values each in mean and std; or give float tensors."
        )


def _channels(model: str, options: dict[str, Any], dataset: Dataset) -> int:
    if not is_from_library(model):
        return dataset.source.channels
    return 3 if dataset.source.ready_shape else library_channels(model, options)  # ready tensors may have any number


def with_tensor_shape(card: Card, dataset: Dataset) -> Card:
    if not dataset.source.ready_shape:
        return card
    height, width, channels = dataset.source.ready_shape
    return replace(card, tensor_shape=[channels, height, width])


def _with_own_sizes(card: Card, config: Config, pretrained: Pretrained) -> Card:
    """Takes the image sizes of the pretrained weights, where the config leaves them open."""
    if not pretrained.sides:
        return card
    crop, resize = pretrained.sides
    if config.leaves_size_to_weights:
        card = replace(card, image_size=crop, crop=crop)
    if not config.val_resize:
        card = replace(card, resize=round(card.crop * resize / crop) if config.random_crop else card.crop)
    return replace(card, squash=pretrained.squash)


def describe_start(pretrained: Pretrained, card: Card, kept_head: bool) -> list[str]:
    lines = [f"Starting from {pretrained.origin}, with {'its head too' if kept_head else 'a new head'}."]
    lines += pretrained.describe()
    if pretrained.obstacle not in ("", BACKBONE):
        lines.append(f"The model does not start with the results of its own library, because {pretrained.obstacle}.")
    if card.prepares_images and follows_its_weights(card.model):
        lines.append(f"Images: {_size(card)} pixels; to validate, {card.preprocessing}.")
    if kept_head and not pretrained.classes:
        lines.append("The weights name no classes, so they are assumed to have the data's, in the same order.")
    if card.prepares_images and not pretrained.mean:
        lines.append(f"The weights give no preprocessing, so {card.statistics} are assumed.")
    return lines


def _size(card: Card) -> str:
    return str(card.image_size) if card.aspect == 1 else "{} x {}".format(*card.built_for)
