"""The config.json and the image processor of a model in the format of the transformers library."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config.options import to_options
from hvdtrain.errors import UserError
from hvdtrain.models import class_names, transformers_models
from hvdtrain.models.weights import BACKBONE, Pretrained

PROCESSOR = "preprocessor_config.json"
UNNAMED = re.compile(r"LABEL_\d+")
INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
LEAST_SQUASHED_SIDE = 384  # from there on, ConvNeXt's processor cuts nothing off
PROBE_SHAPE = (3, 301, 419)


def is_its_config(config: dict[str, Any]) -> bool:
    """timm's config.json may name the wrapper by which transformers loads it."""
    return "model_type" in config and "architecture" not in config


def with_config(source: Pretrained, config: dict[str, Any], folder: Path) -> Pretrained:
    model = f"{transformers_models.PREFIX}{config['model_type']}"
    if model not in transformers_models.names():
        raise UserError(
            f"{source.origin} is a transformers model of the type {config['model_type']}, which hvdtrain cannot "
            f"build. Choose one of these types: {', '.join(transformers_models.MODEL_TYPES)}."
        )
    known = transformers_models.option_names(model)
    options = to_options({name: value for name, value in config.items() if name in known})
    names = class_names.in_order(config.get("id2label") or {})
    classes = None if all(map(UNNAMED.fullmatch, names)) else class_names.as_synsets(names)
    source = replace(source, model=model, options=dict(options), classes=classes, obstacle=_obstacle(config, model))
    return _with_processor(source, folder) if (folder / PROCESSOR).exists() else source


def _obstacle(config: dict[str, Any], model: str) -> str:
    classifier = transformers_models.classifier_class(model).__name__
    saved = (config.get("architectures") or [classifier])[0]
    if saved != classifier:
        return f"it is a {saved}, and not a {classifier}" if "Classification" in saved else BACKBONE
    if config.get("problem_type") == "regression":
        return "it was trained for regression"
    has_one_logit = len(config.get("id2label") or ()) == 1
    if config.get("problem_type") == "multi_label_classification" and not has_one_logit:
        return "it gives an image several classes"
    return ""


def _with_processor(source: Pretrained, folder: Path) -> Pretrained:
    """Processors have many switches, so our reading of its sizes counts only if it gives the same pixels."""
    processor = transformers_models.load_processor(folder)
    sides, squash = _geometry(processor)
    mean, std = _statistics(processor)
    interpolation = INTERPOLATIONS.get(processor.resample)
    source = replace(source, mean=mean, std=std, interpolation=interpolation)
    read = replace(source, sides=sides, squash=squash)
    if _gives_same_pixels(read, processor):
        return read
    departure = f"Its {type(processor).__name__} does more than a bilinear or bicubic resize and a square central crop."
    return replace(source, departure=departure)


def _geometry(processor: Any) -> tuple[tuple[int, int] | None, bool]:
    """The crop and the resize; and whether that is of both sides."""
    shorter_side = processor.size.get("shortest_edge")
    side = shorter_side or processor.size.get("height")
    if not side:
        return None, False
    if crop_fraction := getattr(processor, "crop_pct", None):
        squash = side >= LEAST_SQUASHED_SIDE
        return (side, side if squash else int(side / crop_fraction)), squash
    crop = processor.crop_size["height"] if processor.do_center_crop else side
    return (crop, side), not shorter_side


def _statistics(processor: Any) -> tuple[list[float], list[float]]:
    """For pixels between 0 and 1."""
    white = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return _divided(mean, white), _divided(std, white)


def _divided(values: Any, divisor: float) -> list[float]:
    return [value / divisor for value in (values if isinstance(values, list | tuple) else [values])]


def _gives_same_pixels(read: Pretrained, processor: Any) -> bool:
    from torchvision.transforms import InterpolationMode, v2

    if not (read.sides and read.interpolation and read.mean and read.std):
        return False
    crop, side = read.sides
    image = torch.randint(256, PROBE_SHAPE, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image = image[: read.options.get("num_channels", 3)]
    theirs = processor(v2.functional.to_pil_image(image), return_tensors="pt")["pixel_values"][0]
    resized = v2.functional.resize(
        image, [side, side] if read.squash else [side], InterpolationMode(read.interpolation)
    )
    top, left = ((length - crop) // 2 for length in resized.shape[1:])
    ours = resized[:, top : top + crop, left : left + crop]
    pixels = 255 * (theirs * torch.tensor(read.std).view(-1, 1, 1) + torch.tensor(read.mean).view(-1, 1, 1))
    return pixels.shape[1:] == ours.shape[1:] and bool((pixels - ours).abs().mean() < 1)
