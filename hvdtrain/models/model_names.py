"""What a model's name says: which library has it, or that it is the user's own."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hvdtrain.components import factories
from hvdtrain.config import Config
from hvdtrain.eager import import_torchvision
from hvdtrain.errors import UserError, did_you_mean
from hvdtrain.models import timm_models, transformers_models
from hvdtrain.models.small import SMALL_MODELS
from hvdtrain.models.timm_models import is_timm
from hvdtrain.models.transformers_models import is_transformers

OwnModel = nn.Module | Callable[..., nn.Module]
OWN_MODEL = factories.GIVEN_IN_PYTHON


def is_from_library(name: str) -> bool:
    return name not in SMALL_MODELS and not is_users(name)


def is_users(name: str) -> bool:
    return name == OWN_MODEL or ":" in name


def is_torchvision(name: str) -> bool:
    return is_from_library(name) and not follows_its_weights(name)


def follows_its_weights(name: str) -> bool:
    """Whether the model's images are prepared as its pretrained weights say, and not as the recipe does."""
    return is_timm(name) or is_transformers(name)


def library_channels(name: str, options: Mapping[str, Any]) -> int:
    """Of the images that a library's model takes."""
    channels = options.get("num_channels" if is_transformers(name) else "in_chans", 3)
    if channels not in (1, 3):
        raise UserError(
            f"{name} is to take images of {channels} channels, but images are read as grey or RGB. "
            "Choose a model for 1 or 3 channels."
        )
    return channels


def full_name(name: str) -> str:
    """A name that only timm has gets its prefix, so that it keeps its meaning if torchvision takes it up."""
    if not is_from_library(name) or (not is_timm(name) and name in _torchvision_names()):
        return name
    if is_transformers(name):
        if name not in transformers_models.names():
            raise UserError(f"There is no model {name}. Choose one of {', '.join(transformers_models.names())}.")
        return name
    timm_names = timm_models.names()
    prefixed = timm_models.PREFIX + name.removeprefix(timm_models.PREFIX)
    if prefixed in timm_names:
        return prefixed
    if prefixed.partition(".")[0] in timm_names:
        raise UserError(f"{name} names weights, and not a model. Use --pretrained {prefixed}")
    bare = [*SMALL_MODELS, *_torchvision_names(), *(each.removeprefix(timm_models.PREFIX) for each in timm_names)]
    raise UserError(
        f"There is no model {name}.{did_you_mean(name, timm_names if is_timm(name) else bare)} Choose mnist_cnn, mlp, "
        "airbench93, a classifier of torchvision, timm or transformers, or your own as package.module:factory."
    )


def _torchvision_names() -> list[str]:
    models = import_torchvision().models
    return list(models.list_models(models))


def chosen_name(config: Config, own: OwnModel | None) -> str | None:
    """The model that the user chose, as opposed to one that weights name."""
    return config.model if own is None else OWN_MODEL
