"""torchvision's published weights, and the arguments that its training script and scripts like it save."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.errors import UserError
from hvdtrain.models.card import IMAGENET
from hvdtrain.models.class_names import imagenet_synsets
from hvdtrain.models.model_names import is_torchvision
from hvdtrain.models.weights import Pretrained

NAME = re.compile(r"(\w+_Weights\.)?(DEFAULT|IMAGENET\w+)", re.IGNORECASE)
USUAL_CROP_FRACTION = 224 / 256


def with_arguments(source: Pretrained, told: dict[str, Any]) -> Pretrained:
    if isinstance(name := told["arch"], str):
        source = replace(source, model=name if ":" in name else name.partition(".")[0])
    if told.get("val_crop_size"):  # torchvision's script always normalises so
        source = replace(source, mean=IMAGENET[0], std=IMAGENET[1])
    if told.get("mean") and told.get("std"):
        source = replace(source, mean=list(map(float, told["mean"])), std=list(map(float, told["std"])))
    crop = told.get("val_crop_size") or told.get("img_size") or told.get("input_size")
    if isinstance(crop, list | tuple) and crop:
        crop = crop[-1]
    if isinstance(crop, int):
        resize = told.get("val_resize_size") or crop / (told.get("crop_pct") or USUAL_CROP_FRACTION)
        source = replace(source, sides=(crop, max(crop, int(resize))))
    if told.get("interpolation") in ("bilinear", "bicubic"):
        source = replace(source, interpolation=told["interpolation"])
    return source


def download(name: str, model: str | None, offline: bool) -> Pretrained:
    from torch.hub import get_dir
    from torchvision import models

    family, _, version = name.rpartition(".")
    architecture = family.lower().removesuffix("_weights") or (model if model and is_torchvision(model) else "resnet50")
    try:
        choices = models.get_model_weights(architecture).__members__
    except ValueError:
        raise UserError(f"torchvision has no weights for {architecture}. Try ResNet50_Weights.IMAGENET1K_V2.") from None
    if (weights := choices.get(version.upper())) is None:
        raise UserError(f"torchvision has no weights {name}. For {architecture} it has: {', '.join(choices)}.")
    cached = Path(get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    fix = f"Download {weights.url} on a login node, to {cached}."
    if offline and not cached.exists():
        raise UserError(f"{name} is not on disk, and the run is offline. {fix}")
    try:
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get {name}: {error}. {fix}") from None
    return as_published(Pretrained(name, dict(state)), cached.name, architecture)


def as_published(source: Pretrained, file_name: str, model: str | None) -> Pretrained:
    """A file under the name that torchvision gave it gets torchvision's description."""
    if source.card or not model or not is_torchvision(model):
        return source
    from torchvision import models

    published = models.get_model_weights(model) if model in models.list_models(models) else []
    if not (weights := next((each for each in published if each.url.endswith(f"/{file_name}")), None)):
        return source
    prepare = weights.transforms()
    # For these weights torchvision turns on `transform_input`, which undoes ImageNet's statistics and applies 0.5.
    mean, std = ([0.5] * 3,) * 2 if model in ("googlenet", "inception_v3") else (prepare.mean, prepare.std)
    return Pretrained(
        source.origin,
        source.weights,
        model=model,
        classes=imagenet_synsets(),
        mean=mean,
        std=std,
        sides=(prepare.crop_size[0], prepare.resize_size[0]),
        interpolation=prepare.interpolation.value,
    )
