"""timm's models, which go by timm/NAME. timm takes seconds to import, so only a run that uses one imports it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

PREFIX = "timm/"
PREPROCESSING = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
# timm's weights of these fit torchvision's networks of the same names, and are put into those.
SAME_AS_TORCHVISION = re.compile(
    r"resnet(18|34|50|101|152)|resnext(50_32x4d|101_32x8d|101_64x4d)|wide_resnet(50|101)_2|"
    r"densenet(121|161|169|201)|inception_v3"
)


def is_timm(model: str) -> bool:
    return model.startswith(PREFIX) and ":" not in model


def names() -> list[str]:
    import timm

    return [PREFIX + name for name in timm.list_models()]


def model_for(architecture: str, options: Mapping[str, Any]) -> str:
    """The model that takes the weights which timm saved of an architecture."""
    if SAME_AS_TORCHVISION.fullmatch(architecture) and not options:
        return architecture
    return PREFIX + architecture if PREFIX + architecture in names() else architecture


def has_fixed_size(name: str) -> bool:
    """Whether timm builds that architecture for one size of image."""
    import timm

    return bool(getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False))


def default_preprocessing(name: str) -> dict[str, Any]:
    """Of an architecture, or of its weights if the name has their tag. Empty for one that timm does not know."""
    import timm

    try:
        published = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        return {}
    return {key: getattr(published, key) for key in PREPROCESSING}


def create(model: str, shape: tuple[int, int], /, num_classes: int, **options: Any) -> nn.Module:
    import timm

    name = model.removeprefix(PREFIX)
    if all(shape) and has_fixed_size(name):
        options = {"img_size": shape[0] if shape[0] == shape[1] else shape} | options
    return timm.create_model(name, num_classes=num_classes, **options)


def as_timm_loads(
    weights: dict[str, torch.Tensor], outputs: int, model: str, shape: tuple[int, int], options: Mapping[str, Any]
) -> dict[str, torch.Tensor] | None:
    """timm resizes position embeddings, and renames the tensors of older files. None if that is not enough."""
    source = {"state_dict": dict(weights), "num_classes": outputs}  # with equal heads, timm lets nothing be missing
    try:
        loaded = create(model, shape, outputs, pretrained=True, pretrained_cfg_overlay=source, **options)
        return dict(loaded.state_dict())
    except (RuntimeError, KeyError, AssertionError, ValueError):
        return None


def imagenet_classes(count: int) -> list[str] | None:
    """Those of ImageNet's larger editions, which are known by their sizes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    edition = infer_imagenet_subset({"num_classes": count})
    return ImageNetInfo(edition).label_names() if edition else None
