"""The `meta` of a checkpoint of mmpretrain or MMClassification. Its config is Python, which is parsed and never run."""

import ast
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hvdtrain.models import class_names
from hvdtrain.models.card import IMAGENET
from hvdtrain.models.timm_models import SAME_AS_TORCHVISION
from hvdtrain.models.torch_files import Tensors
from hvdtrain.models.weights import Pretrained

Section = dict[str, Any]
USUAL_SIDES = (224, 256)
NO_CONFIG = "The checkpoint has no config, so mmpretrain's usual preprocessing is assumed where no flag gives another."
OTHER_PIPELINE = "Its pipeline does more than a resize and a square central crop."
BY_OPENCV = "mmpretrain resized with OpenCV, which does not antialias, so its logits differ somewhat from ours."
# With other values, its ResNet has the tensors of torchvision's and computes something else.
AS_TORCHVISION = {"style": "pytorch", "strides": [1, 2, 2, 2], "dilations": [1, 1, 1, 1]}
KEEP_GEOMETRY = {
    "LoadImageFromFile",
    "Normalize",
    "ImageToTensor",
    "ToTensor",
    "Collect",
    "PackInputs",
    "PackClsInputs",
}


def is_its_checkpoint(content: dict[Any, Any], weights: Tensors) -> bool:
    return isinstance(content.get("meta"), dict) and any(name.startswith("backbone.") for name in weights)


def with_meta(source: Pretrained, meta: Section) -> Pretrained:
    if names := _at(meta, "dataset_meta", "classes") or meta.get("CLASSES"):
        source = replace(source, classes=class_names.as_synsets(class_names.in_order(names)))
    text = meta.get("cfg") or meta.get("config")
    if not text:
        return replace(source, mean=IMAGENET[0], std=IMAGENET[1], sides=USUAL_SIDES, departure=NO_CONFIG)
    config = _parsed(str(text))
    pipeline = _at(config, "val_dataloader", "dataset", "pipeline") or _at(config, "data", "val", "pipeline") or []
    steps = {_kind(step): step for step in pipeline}
    source = _with_model(source, config.get("model") or {})
    source = _with_statistics(source, config, steps)
    return _with_geometry(source, steps)


def _with_model(source: Pretrained, model: Section) -> Pretrained:
    backbone = model.get("backbone") or {}
    name = f"{_kind(backbone).lower()}{backbone.get('depth')}"
    if _kind(backbone) == "ResNeXt":
        name += f"_{backbone.get('groups', 32)}x{backbone.get('width_per_group', 4)}d"
    if SAME_AS_TORCHVISION.fullmatch(name):
        source = replace(source, model=name)
    for key, usual in AS_TORCHVISION.items():
        if backbone.get(key, usual) != usual:
            return replace(source, obstacle=f"its backbone has {key}={backbone[key]}, and torchvision's has {usual}")
    if model.get("neck") and _kind(model["neck"]) != "GlobalAveragePooling":
        return replace(source, obstacle="its neck is not GlobalAveragePooling")
    if _kind(model.get("head")).startswith("MultiLabel"):
        return replace(source, obstacle="it gives an image several classes")
    return source


def _with_statistics(source: Pretrained, config: Section, steps: dict[str, Section]) -> Pretrained:
    """Its pixels run from 0 to 255, and are in BGR order until `to_rgb` swaps them."""
    told = _at(config, "model", "data_preprocessor") or config.get("data_preprocessor") or {}
    if "Normalize" in steps:
        told = {"to_rgb": True} | steps["Normalize"]
    if not (told.get("mean") and told.get("std")):
        return source
    if not (told.get("to_rgb") or told.get("bgr_to_rgb")):
        return replace(source, obstacle="it takes its channels in BGR order")
    return replace(source, mean=[value / 255 for value in told["mean"]], std=[value / 255 for value in told["std"]])


def _with_geometry(source: Pretrained, steps: dict[str, Section]) -> Pretrained:
    """Only for a resize and a central crop. For any other pipeline the user is asked."""
    resize = steps.get("ResizeEdge") or steps.get("Resize") or {}
    side, other_side = _pair(resize.get("scale") or resize.get("size"))
    crop, other_crop = _pair(_at(steps, "CenterCrop", "crop_size") or side)
    has_other_steps = steps.keys() - KEEP_GEOMETRY - {"ResizeEdge", "Resize", "CenterCrop"}
    is_plain = resize.get("edge", "short") == "short" and not resize.get("keep_ratio") and not has_other_steps
    if not (side and is_plain and other_side in (side, -1) and crop == other_crop <= side):
        return replace(source, departure=OTHER_PIPELINE if resize or has_other_steps else "")
    squash = "Resize" in steps and other_side == side
    interpolation = "bicubic" if resize.get("interpolation") == "bicubic" else "bilinear"
    departure = "" if resize.get("backend") == "pillow" else BY_OPENCV
    return replace(source, sides=(crop, side), squash=squash, interpolation=interpolation, departure=departure)


def _pair(size: Any) -> list[Any]:
    return size if isinstance(size, list) else [size, size]


def _kind(section: Any) -> str:
    """Without a scope, as in mmcls.ResNet."""
    return str(_at(section, "type") or "").rpartition(".")[2]


def _at(section: Any, *keys: str) -> Any:
    for key in keys:
        section = section.get(key) if isinstance(section, dict) else None
    return section


def _parsed(text: str) -> Section:
    try:
        lines = [line for line in ast.parse(text).body if isinstance(line, ast.Assign)]
    except SyntaxError:
        return {}
    return {ast.unparse(line.targets[0]): _value(line.value) for line in lines}


def _value(node: ast.expr) -> Any:
    """None for what is neither a literal nor a call of dict."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    with suppress(ValueError):
        return ast.literal_eval(node)
    return None
