"""The parameter groups that an optimizer gets: which have no weight decay, and which layers learn more slowly."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from hvdtrain.config import Config
from hvdtrain.models.blocks import blocks
from hvdtrain.models.frozen_layers import BatchNorm
from hvdtrain.models.heads import head_parameters

Groups = list[dict[str, Any]]
NO_DECAY = "no_decay"  # marks a group that --no-decay-on excludes
NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm)
NORM_NAME = re.compile(r"Norm(?![a-z])|GRN")  # those of timm and transformers have no common base


def parameter_groups(
    model: nn.Module, config: Config, lr: float, parameters: Sequence[nn.Parameter], loss: nn.Module | None = None
) -> Groups:
    """Of those parameters of the model and the loss. Checkpoints number them in this order."""
    undecayed = _without_decay(model, config) | (_without_decay(loss, config) if loss is not None else set())
    scales = _lr_scales(model, config)
    members: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for parameter in parameters:
        members.setdefault((parameter in undecayed, scales.get(parameter, 1.0)), []).append(parameter)
    groups = []
    for has_no_decay, scale in sorted(members):
        decay = {"weight_decay": 0.0, NO_DECAY: True} if has_no_decay else {"weight_decay": config.weight_decay}
        groups.append({"params": members[has_no_decay, scale], "lr": lr * scale, **decay})
    return groups


def _without_decay(model: nn.Module, config: Config) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if _is_excluded_from_decay(module, name, parameter, config)
    }


def _is_excluded_from_decay(module: nn.Module, name: str, parameter: nn.Parameter, config: Config) -> bool:
    if config.no_decay_on == "nothing":
        return False
    if isinstance(module, NORMS):
        return True
    is_vector = not config.only_torch_norms and sum(length > 1 for length in parameter.shape) <= 1
    if is_vector and any(NORM_NAME.search(kind.__name__) for kind in type(module).__mro__):
        return True
    # As in timm, whatever has one dimension counts as a bias: so layer scales do, and a class token does not.
    return config.no_decay_on == "norm_and_bias" and (name.endswith("bias") or (is_vector and parameter.dim() <= 1))


def _lr_scales(model: nn.Module, config: Config) -> dict[nn.Parameter, float]:
    """Of the backbone. The head learns at the full learning rate."""
    if config.backbone_lr_scale == config.layer_decay == 1:
        return {}
    head = set(head_parameters(model))
    depths = _depths_by_timm(model) if hasattr(model, "group_matcher") else _depths(model, head)
    return {
        parameter: config.backbone_lr_scale * config.layer_decay**depth
        for parameter, depth in depths.items()
        if parameter not in head
    }


def _depths(model: nn.Module, head: set[nn.Parameter]) -> dict[nn.Parameter, int]:
    """How many layers lie above each parameter. A layer is a block; in a model without any, a Linear or a Conv2d."""
    layers = list(blocks(model)) or [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    firsts = {next(layer.parameters(), None) for layer in layers}
    numbers = {}
    number = 0
    for parameter in model.parameters():
        if parameter not in head:
            number += parameter in firsts
            numbers[parameter] = number
    return {parameter: number + 1 - own for parameter, own in numbers.items()}


def _depths_by_timm(model: Any) -> dict[nn.Parameter, int]:
    from timm.models import group_parameters

    numbers = group_parameters(model, model.group_matcher(coarse=False), reverse=True)
    top = max(numbers.values())
    return {parameter: top - numbers.get(name, top) for name, parameter in model.named_parameters()}
