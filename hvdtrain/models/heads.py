"""Finds the head of a model: the part that has an output for each class."""

from torch import nn

from hvdtrain.errors import UserError

HeadLayer = nn.Linear | nn.Conv2d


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
