"""Builds the model that a config names, with a head that fits the data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from hvdtrain.components import factories
from hvdtrain.config import Config
from hvdtrain.config.foreign import REPLACED
from hvdtrain.errors import UserError, is_out_of_memory
from hvdtrain.models import blur, dropping
from hvdtrain.models.card import Card
from hvdtrain.models.constructing import construct
from hvdtrain.models.frozen_layers import freeze_backbone, set_training
from hvdtrain.models.heads import head_name
from hvdtrain.models.initialising import initialise
from hvdtrain.models.model_names import OwnModel
from hvdtrain.models.timm_models import is_timm
from hvdtrain.models.transformers_models import is_transformers


def build(card: Card, config: Config, own: OwnModel | None = None) -> nn.Module:
    """On the CPU and in training mode, with initial weights that depend on the seed alone. It has never been run."""
    model = _construct_with_drop_rates(card, config, own)
    if any(map(_is_sync_batch_norm, model.modules())):
        raise UserError(REPLACED["sync_bn"])
    if card.blur_pool != "off":
        blur.add_blur_pool(model, max_pools=card.blur_pool == "all")
    _materialise(model, card, lambda: construct(card, config.seed, own))
    initialise(model, config)
    if config.dropout == 0 or (config.dropout and not is_timm(card.model)):
        dropping.set_dropout(model, model.get_submodule(head_name(model)), config.dropout)
    if config.drop_path is not None or config.dropout == 0:
        dropping.set_drop_path(model, card.model, config.drop_path or 0)
    set_training(model)
    if config.freeze_backbone:
        freeze_backbone(model, len(card.classes))
    return model


def _is_sync_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.SyncBatchNorm) or type(module).__name__ == "SyncBatchNorm"


def _construct_with_drop_rates(card: Card, config: Config, own: OwnModel | None) -> nn.Module:
    """timm and transformers make the layers that drop only when they are told their rates."""
    if not (is_timm(card.model) or is_transformers(card.model)):
        return construct(card, config.seed, own)
    rates = {"drop_rate": config.dropout if is_timm(card.model) else None, "drop_path_rate": config.drop_path}
    options = card.model_options | {name: rate for name, rate in rates.items() if rate}
    try:
        return construct(replace(card, model_options=options), config.seed, None)
    except UserError as error:
        if config.drop_path and "drop_path_rate" in str(error):
            raise dropping.no_drop_path(card.model) from None
        raise


def place(model: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    model.to(device)
    for parameter in model.parameters():
        if parameter.dim() == 4:
            memory_format = torch.channels_last if channels_last else torch.contiguous_format
            parameter.data = parameter.data.to(memory_format=memory_format)
    return model


@contextmanager
def explaining_failure(card: Card, shape: Sequence[int]) -> Iterator[None]:
    """Around a trial of the model on images of that shape."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, RuntimeError | AssertionError | ValueError):  # as layers refuse a size
            cause = f"{error} Check --image-size."
        else:
            cause = f"it raised {factories.describe(error)}."
        raise UserError(f"{card.model} cannot take images of shape {tuple(shape)}: {cause}") from None


@torch.no_grad()
def _materialise(model: nn.Module, card: Card, make_twin: Callable[[], nn.Module]) -> None:
    """Lazy layers take their weights from a twin that has seen an image."""
    lazy = [name for name, module in model.named_modules() if _is_lazy(module)]
    if not lazy:
        return
    twin = make_twin()
    twin.eval()
    shape = (2, *card.input_shapes[0])
    with explaining_failure(card, shape):
        twin(torch.zeros(shape))
    for name in lazy:
        if _is_lazy(twin.get_submodule(name)):
            raise UserError(f"The lazy layer {name} of {card.model} is not used in eval mode. Give it its size.")
        model.get_submodule(name).load_state_dict(twin.get_submodule(name).state_dict())


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)]))
