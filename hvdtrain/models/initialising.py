"""The initial weights that a recipe asks for, in place of the factory's."""

import math
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.models.frozen_layers import BatchNorm, has_only_frozen_parameters
from hvdtrain.models.heads import head_name, head_names


def initialise(model: nn.Module, config: Config) -> None:
    """What the factory froze keeps its weights, which could never be learnt again."""
    modules = [module for module in model.modules() if not has_only_frozen_parameters(module)]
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
