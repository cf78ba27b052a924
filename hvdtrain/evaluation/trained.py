"""A trained model as it is used outside hvdtrain: by `hvdtrain.load`, and in an export."""

import os
import warnings
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from hvdtrain.config import Config
from hvdtrain.config.scope import refuse_unused
from hvdtrain.data.loader_setup import for_validation
from hvdtrain.data.loading.decoding import Picture, UnreadableImage, read_bytes, to_rgb
from hvdtrain.errors import UserError
from hvdtrain.evaluation import classifier
from hvdtrain.models import pretrained
from hvdtrain.models.card import Card, in_grey
from hvdtrain.tasks.model_call import with_embeddings
from hvdtrain.tasks.tta import WithTta


class Trained(nn.Module):
    """Takes batch x channels x height x width, from 0 to 1. Gives logits, or in regression the targets' own unit."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, card: Card) -> None:
        super().__init__()
        self.task = card.task
        self.classes = card.classes
        self.viewed = WithTta(model, card.test_views, slice(len(card.classes)))
        self._card = card
        self.register_buffer("mean", torch.tensor(card.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(card.std).view(-1, 1, 1))
        if card.target_std:
            self.register_buffer("target_mean", torch.tensor(card.target_mean))
            self.register_buffer("target_std", torch.tensor(card.target_std))
        self.eval()

    @property
    def model(self) -> nn.Module:
        """The network alone, which takes normalised images."""
        return self.viewed.model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.viewed((images - self.mean) / self.std)
        return logits * self.target_std + self.target_mean if self._card.target_std else logits

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        """What the head reads: batch x features."""
        return with_embeddings(self.viewed, self.model, self._card, (images - self.mean) / self.std)[1]

    def preprocess(self, image: Any) -> torch.Tensor:
        """From a path, a file's bytes, a PIL image or uint8 pixels, to one input as validation makes it."""
        card = self._card
        pixels = np.empty((*card.shape_for(card.crop), 3), np.uint8)
        try:
            picture = Picture(_content(image))
            is_grey = picture.exact().shape[2] == 1
            for_validation(card).apply(picture, card.crop, Random(0), pixels)
        except UnreadableImage as error:
            raise UserError(f"The image {image!r:.200} cannot be read: {error}.") from None
        images = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        if card.channels == 1:
            images = images[:, :1] if is_grey else in_grey(images)
        return images[0] / 255


def _content(image: Any) -> bytes | np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_bytes(os.fspath(image))
    if isinstance(image, bytes):
        return image
    pixels = to_rgb(image) if isinstance(image, Image.Image) else np.atleast_3d(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)):
        raise UserError("Give a path, a file's bytes, a PIL image, or uint8 pixels as height x width (x 3).")
    return pixels


def load_trained(name: str, config: Config) -> Trained:
    refuse_unused("load", config.origin.overrides)
    with torch.random.fork_rng(devices=[]):  # building a model seeds the generator, which is the caller's
        source = pretrained.fetch(name, config.model, config.offline, to_score=True)
        loaded = classifier.load(source, replace(config, channels_last=False, device="cpu"), torch.device("cpu"))
    for note in loaded.notes:
        if note.startswith("WARNING"):
            warnings.warn(note.removeprefix("WARNING: "), stacklevel=3)
    return Trained(loaded.model, loaded.card)
