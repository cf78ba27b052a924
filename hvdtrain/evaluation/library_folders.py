"""Writes a model as a folder that timm or transformers loads, with its classes and its preprocessing."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from hvdtrain import extras
from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.credentials import without_credentials
from hvdtrain.errors import UserError
from hvdtrain.evaluation.anonymous import anonymous_value
from hvdtrain.files import write_json
from hvdtrain.models import timm_models, transformers_models
from hvdtrain.models.card import Card
from hvdtrain.models.foreign.from_transformers import INTERPOLATIONS
from hvdtrain.models.heads import head_names

LogitsFunction = Callable[[torch.Tensor], torch.Tensor]  # from samples x channels x height x width, between 0 and 1

PROBLEM_TYPES = {CLASSIFICATION: None, MULTILABEL: "multi_label_classification", REGRESSION: "regression"}


@torch.no_grad()
def _for_a_folder(model: nn.Module, card: Card) -> nn.Module:
    """A folder holds only the network, so its head has to give a regression's own unit."""
    if card.pad or card.aspect != 1:
        raise UserError("A library's folder cannot say that images are padded or not square. Export to .onnx or .pt2.")
    if not card.target_std:
        return model
    model = copy.deepcopy(model)
    std = torch.tensor(card.target_std)
    for head in map(model.get_submodule, head_names(model)):
        head.get_parameter("weight").transpose(0, -1).mul_(std)
        head.get_parameter("bias").mul_(std).add_(torch.tensor(card.target_mean))
    return model


def write_timm(model: nn.Module, card: Card, path: Path) -> None:
    import timm

    name = card.model.removeprefix(timm_models.PREFIX)
    if not timm.is_model(name):
        raise UserError(f"timm has no {card.model}, so it could not load the folder. Export to .onnx or .pt2.")
    if card.blur_pool != "off":
        raise UserError(f"timm's {name} lacks this model's BlurPool. Export to .onnx or .pt2.")
    model = _for_a_folder(model, card)
    is_fixed = timm_models.has_fixed_size(name)
    crop_fraction = card.crop / card.resize
    if int(card.crop / crop_fraction) != card.resize:  # timm rounds down
        crop_fraction = math.nextafter(crop_fraction, 0)
    preparation = {
        "input_size": [card.channels, card.crop, card.crop],
        "fixed_input_size": is_fixed,
        "crop_pct": crop_fraction,
        "crop_mode": "squash" if card.squash else "center",
        "interpolation": card.interpolation,
        "mean": card.mean,
        "std": card.std,
    }
    layers = getattr(model, "pretrained_cfg", None) or vars(timm.models.get_pretrained_cfg(name) or object)
    options = anonymous_value(without_credentials(card.model_options))
    if is_fixed:
        options = {"img_size": card.image_size} | options
    config = {
        "architecture": name,
        "exported_by": "hvdtrain",
        "task": card.task,
        "num_classes": len(card.classes),
        "label_names": card.classes,
        "model_args": options,
        "pretrained_cfg": preparation | {key: layers.get(key) for key in ("first_conv", "classifier")},
    }
    path.mkdir()
    write_json(path / "config.json", config)
    weights = {key: tensor.clone().contiguous() for key, tensor in model.state_dict().items()}
    (path / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


def open_timm(path: Path) -> LogitsFunction:
    import timm

    model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    preprocessing = timm.data.resolve_model_data_config(model)
    return _normalising(model, preprocessing["mean"], preprocessing["std"])


def write_transformers(model: nn.Module, card: Card, path: Path) -> None:
    transformers = extras.load("transformers", "This export")
    if card.blur_pool != "off":
        raise UserError("transformers lacks this model's BlurPool. Export to .onnx or .pt2.")
    network = transformers_models.for_one_size(_for_a_folder(model, card), card.crop)
    network.config.problem_type = PROBLEM_TYPES[card.task]
    network.config.id2label = dict(enumerate(card.classes))
    network.config.label2id = {name: number for number, name in enumerate(card.classes)}
    network.config.exported_by = "hvdtrain"
    processor = transformers.BitImageProcessor(  # it has any resize and crop
        size={"height": card.resize, "width": card.resize} if card.squash else {"shortest_edge": card.resize},
        crop_size={"height": card.crop, "width": card.crop},
        resample=next(number for number, name in INTERPOLATIONS.items() if name == card.interpolation),
        image_mean=card.mean * (card.channels // len(card.mean)),
        image_std=card.std * (card.channels // len(card.std)),
        do_convert_rgb=card.channels == 3,
    )
    with transformers_models.quiet():
        network.save_pretrained(path)
        processor.save_pretrained(path)


def open_transformers(path: Path) -> LogitsFunction:
    transformers = extras.load("transformers", "This export")
    with transformers_models.quiet():
        model = transformers.AutoModelForImageClassification.from_pretrained(path, use_kernels=False)
    processor = transformers_models.load_processor(path)
    return _normalising(lambda images: model(images).logits, processor.image_mean, processor.image_std)


def _normalising(model: LogitsFunction, mean: Sequence[float], std: Sequence[float]) -> LogitsFunction:
    return lambda images: model((images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1))
