"""Calls a model as it is tested, and reads what it gives."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.config.tasks import CLASSIFICATION, REGRESSION
from hvdtrain.data.loading.loader import LABEL, NUMBER, VALUES, Batch
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.loading.transfer import in_memory_format
from hvdtrain.errors import UserError
from hvdtrain.models.card import Card
from hvdtrain.models.heads import head_name
from hvdtrain.runtime.devices import autocast, resolve_precision
from hvdtrain.tasks.outputs import NOT_FINITE, Outputs
from hvdtrain.tasks.tta import VIEWS, WithTta

Given = tuple[torch.Tensor, torch.Tensor]  # logits and embeddings


class ModelCall:
    def __init__(
        self,
        config: Config,
        card: Card,
        device: torch.device,
        num_targets: int = 0,
        label_map: np.ndarray | None = None,  # from the data's classes to the model's, where they differ
        outputs: list[int] | slice | None = None,  # those to choose among; classes then count among them
        embeds: bool = False,
    ) -> None:
        self.card = card
        self._device = device
        self._precision = resolve_precision(config.precision, device)
        self._channels_last = config.channels_last
        self._num_targets = num_targets
        self._label_map = label_map
        # A head may have more outputs than there are classes. Only a classifier can choose one of those.
        self._outputs = outputs or slice(None if card.task == CLASSIFICATION else len(card.classes))
        self._embeds = embeds

    def __call__(self, model: nn.Module, batch: Batch) -> Given:
        """Returns the logits and the embeddings, which stay on the device."""
        images = in_memory_format(self.card.normalise(batch.images.to(self._device)), self._channels_last)
        tested = WithTta(model, self.card.test_views, self._outputs)
        with autocast(self._precision, self._device):
            if self._embeds:
                return with_embeddings(tested, model, self.card, images)
            return tested(images), images.new_empty(len(images), 0)

    def read(self, batch: Batch, given: list[Given]) -> Outputs:
        """`given` has a result for each part of the batch."""
        nothing = [(torch.empty(0, len(self.card.classes)), torch.empty(0, 0))]
        logits, embeddings = (torch.cat(parts).float().cpu().numpy() for parts in zip(*given or nothing, strict=True))
        if self.card.task == REGRESSION:
            logits = logits * np.array(self.card.target_std) + self.card.target_mean
        records = batch.records.cpu().numpy()
        rows = records[:, NUMBER].astype(np.int64)
        labels = records[:, LABEL].astype(np.int64)
        if self._label_map is not None:
            labels = np.where(labels == LEFT_OUT, LEFT_OUT, self._label_map[labels])
        # A classifier may rule a class out with minus infinity.
        is_finite = np.isfinite(logits.max(1)) if self.card.task == CLASSIFICATION else np.isfinite(logits).all(1)
        errors = np.where(is_finite, "", NOT_FINITE).astype(object)
        for image in batch.skipped:
            errors[rows == image.row] = image.reason
        return Outputs(rows, labels, records[:, VALUES : VALUES + self._num_targets].copy(), logits, embeddings, errors)


def with_embeddings(tested: nn.Module, model: nn.Module, card: Card, images: torch.Tensor) -> Given:
    """An embedding is what the head of `model` reads. It is averaged over the views, as the logits are."""
    with _inputs_of_head(model) as inputs:
        logits = tested(images)
    views = VIEWS[card.test_views]
    if len(inputs) != len(views) or len(inputs[0]) != len(images):
        raise UserError(
            f"{card.model} does not call its last layer, {head_name(model)}, once on a batch of images, so it has no "
            "embeddings to give. End the model with a Linear layer."
        )
    weighted = [view.weight * each for view, each in zip(views, inputs, strict=True)]
    return logits, sum(weighted[1:], weighted[0])


@contextmanager
def _inputs_of_head(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    inputs: list[torch.Tensor] = []

    def note(head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        features = arguments[0].float()
        if isinstance(head, nn.Conv2d):
            features = features.movedim(1, -1)
        inputs.append(features.reshape(len(features), -1, features.shape[-1]).mean(1))  # over places or tokens

    with model.get_submodule(head_name(model)).register_forward_pre_hook(note):
        yield inputs
