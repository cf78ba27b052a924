"""Builds the model that a config names, with a head that fits the data."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from hvdtrain.components import factories
from hvdtrain.config import Config
from hvdtrain.config.foreign import REPLACED
from hvdtrain.eager import import_torchvision
from hvdtrain.errors import UserError, did_you_mean, is_out_of_memory
from hvdtrain.models import blur, dropping, timm_models, transformers_models
from hvdtrain.models.card import Card
from hvdtrain.models.small import SMALL_MODELS
from hvdtrain.models.timm_models import is_timm
from hvdtrain.models.transformers_models import is_transformers
from hvdtrain.runtime.seeding import seed_on_host

OwnModel = nn.Module | Callable[..., nn.Module]
OWN_MODEL = factories.GIVEN_IN_PYTHON
BatchNorm = nn.modules.batchnorm._BatchNorm
HeadLayer = nn.Linear | nn.Conv2d
# With these, the libraries' builders read files and URLs. Options may come from a file of weights.
LOADING_OPTIONS = {"weights", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}

# Users' factories whose models have been found to share no tensors, so that they need not be copied.
_factories_of_fresh_models: WeakValueDictionary[int, Any] = WeakValueDictionary()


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


def factory(name: str, channels: int = 1, shape: tuple[int, int] = (1, 1)) -> Callable[..., nn.Module]:
    """Something to call with `num_classes`."""
    if name in SMALL_MODELS:
        return partial(SMALL_MODELS[name], channels=channels, shape=shape)
    if name == OWN_MODEL:
        raise UserError("These weights belong to a model given in Python. Name it with --model package.module:factory.")
    if ":" in name:
        return factories.import_factory("model", name)
    name = full_name(name)
    if is_timm(name):
        return partial(timm_models.create, name, shape)
    if is_transformers(name):
        return partial(transformers_models.create, name)
    options: dict[str, object] = {"image_size": shape[0]} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    return partial(import_torchvision().models.get_model, name, **options)


def find_model(card: Card, own: OwnModel | None) -> factories.Component:
    shipped = {card.model: factory(card.model, card.channels, card.built_for)} if own is None else {}
    return factories.resolve("model", card.model, card.model_options, shipped, own)


def construct(card: Card, seed: int, own: OwnModel | None) -> nn.Module:
    refused = LOADING_OPTIONS & set(card.model_options)
    if is_from_library(card.model) and refused:
        raise UserError(f"{min(refused)} cannot be an option of {card.model}. Name weights with --pretrained.")
    component = find_model(card, own)

    def make() -> nn.Module:
        seed_on_host(seed)
        model = component.make(num_classes=len(card.classes))
        if not isinstance(model, nn.Module):
            raise component.mistake(f"came out as {type(model).__name__}.")
        return model

    model = make()
    # A copy's hooks would still call the original, so only what the user holds on to is copied.
    if not component.is_own or _factories_of_fresh_models.get(id(component.factory)) is component.factory:
        return model
    if _tensors(model) & _tensors(make()):
        with component.blamed("could not be copied, so build all of its layers inside a factory"):
            return _copy(model).cpu()
    with suppress(TypeError):  # not every callable has weak references
        _factories_of_fresh_models[id(component.factory)] = component.factory
    return model


def with_factory(card: Card, own: OwnModel | None) -> list[Any]:
    """A user's model and what makes it, which between them lead to all of its code."""
    return [factory(card.model) if own is None else own, construct(card, 0, own)]


def _tensors(model: nn.Module) -> set[torch.Tensor]:
    return {*model.parameters(), *model.buffers()}


def _copy(model: nn.Module) -> nn.Module:
    """deepcopy refuses computed tensors, which pruning and weight norm keep on their modules."""
    values = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def build(card: Card, config: Config, own: OwnModel | None = None) -> nn.Module:
    """On the CPU and in training mode, with initial weights that depend on the seed alone. It has never been run."""
    model = _construct_with_drop_rates(card, config, own)
    if any(map(_is_sync_batch_norm, model.modules())):
        raise UserError(REPLACED["sync_bn"])
    if card.blur_pool != "off":
        blur.add_blur_pool(model, max_pools=card.blur_pool == "all")
    _materialise(model, card, lambda: construct(card, config.seed, own))
    _initialise(model, config)
    if config.dropout == 0 or (config.dropout and not is_timm(card.model)):
        dropping.set_dropout(model, model.get_submodule(head_name(model)), config.dropout)
    if config.drop_path is not None or config.dropout == 0:
        dropping.set_drop_path(model, card.model, config.drop_path or 0)
    _set_training(model)
    if config.freeze_backbone:
        _freeze_backbone(model, len(card.classes))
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


def head_name(model: nn.Module) -> str:
    return head_names(model)[0]


def has_head(model: nn.Module) -> bool:
    return any(isinstance(module, HeadLayer) for module in model.modules())


def head_names(model: nn.Module) -> list[str]:
    """The last layer; or those that timm names, of which a distilled model has two."""
    layers = [name for name, module in model.named_modules() if isinstance(module, HeadLayer)]
    if not layers:
        raise UserError("The model has no Linear or Conv2d layer to serve as its head.")
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    if isinstance(named, str):
        named = [named]
    return [name for name in named if name in layers] or layers[-1:]


def head_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name in head_names(model) for parameter in model.get_submodule(name).parameters()]


def plain_head_name(model: nn.Module, num_classes: int) -> str | None:
    """For a head that is no layer, as in a cosine classifier: the last matrix with a row or column for each class."""
    names = [name for name, each in model.named_parameters() if each.dim() == 2 and num_classes in each.shape]
    return names[-1] if names else None


def _set_training(model: nn.Module) -> None:
    """What the factory froze stays in eval mode: a module without trainable parameters, or a layer it picked out.

    Any other module is trained, since libraries hand out whole pretrained models in eval mode.
    """
    frozen = [child for parent in model.modules() for child in parent.children() if _is_frozen(child, parent)]
    model.train()
    for module in frozen:
        module.eval()


def _is_frozen(module: nn.Module, parent: nn.Module) -> bool:
    is_picked_out = parent.training and not list(module.children())
    return not module.training and (is_picked_out or _has_only_frozen_parameters(module))


def _has_only_frozen_parameters(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _freeze_backbone(model: nn.Module, num_classes: int) -> None:
    """The head may be a plain parameter after the last layer, as in a cosine classifier."""
    head = head_parameters(model)
    plain_head = plain_head_name(model, num_classes)
    if plain_head and all(len(parameter) != num_classes for parameter in head):
        head = [model.get_parameter(plain_head)]
    model.requires_grad_(False)
    for parameter in head:
        parameter.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def trains_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) and module.training for module in model.modules())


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


def _initialise(model: nn.Module, config: Config) -> None:
    """What the factory froze keeps its weights, which could never be learnt again."""
    modules = [module for module in model.modules() if not _has_only_frozen_parameters(module)]
    if config.init == "mosaic":
        _initialise_as_mosaic(model, modules)
    for module in modules:
        if config.init == "he_fan_in" and isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")
        if config.zero_gamma and type(module).__name__ in ("Bottleneck", "BasicBlock"):
            _zero_last_norm(module)
    if config.head_std is not None:
        nn.init.normal_(model.get_parameter(f"{head_name(model)}.weight"), std=config.head_std)


def _initialise_as_mosaic(model: nn.Module, modules: list[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
        if isinstance(module, BatchNorm) and module.affine:
            nn.init.uniform_(module.weight)
    for head in map(model.get_submodule, head_names(model)):
        if isinstance(head.bias, torch.Tensor):  # under bce, each class then starts near its prior
            nn.init.constant_(head.bias, -math.log(len(head.bias)))


def _zero_last_norm(block: Any) -> None:
    norms = [child for child in block.children() if isinstance(child, BatchNorm)]
    if norms:
        nn.init.zeros_(norms[-1].weight)
    elif hasattr(block, "zero_init_last"):  # timm's, whose norm may lie deeper or be of another kind
        block.zero_init_last()
