"""Weights from a run folder, a file, torchvision or the Hugging Face hub."""

import importlib.metadata
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import read_json
from hvdtrain.models.building import OWN_MODEL, head_name
from hvdtrain.models.card import Card, read_card

FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


@dataclass(frozen=True)
class Pretrained:
    """Whatever the source does not tell is None."""

    origin: str
    weights: dict[str, torch.Tensor]
    model: str | None = None
    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    card: Card | None = None


def fetch(name: str, model: str | None, offline: bool) -> Pretrained:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if not (path / "model.safetensors").exists():
            raise UserError(f"{path} has no model.safetensors. Name a run that has saved, or a file of weights.")
        return _from_file(path / "model.safetensors", model)
    if path.exists():
        return _from_file(path, model)
    if re.fullmatch(r"(\w+_Weights\.)?(DEFAULT|IMAGENET\w+)", name, re.IGNORECASE):
        return _from_torchvision(name, model, offline)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith(FILE_SUFFIXES) and not path.parent.is_dir():
        return _from_hub(name, offline)
    examples = "Weights can also be named: timm/resnet50.a1_in1k, ResNet50_Weights.IMAGENET1K_V2."
    raise UserError(f"{missing_path('The model', path)} {examples}")


def load_into(model: nn.Module, pretrained: Pretrained, card: Card) -> bool:
    """Returns whether the head was kept, which it is only for the same classes."""
    own, head = model.state_dict(), head_name(model)
    weights = {
        name: tensor for name, tensor in pretrained.weights.items() if name in own or not name.lower().startswith("aux")
    }
    head_keys = [name for name in own if name.rpartition(".")[0] == head]
    keeps_head = pretrained.classes in (None, card.classes)
    keeps_head &= all(name in weights and weights[name].shape == own[name].shape for name in head_keys)
    if not keeps_head:
        weights |= {name: own[name] for name in head_keys}
    # Older files have no BatchNorm step counters.
    weights = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")} | weights
    unfit = [
        name
        for name in own | weights
        if name not in own or name not in weights or own[name].shape != weights[name].shape
    ]
    if unfit:
        raise UserError(
            f"{pretrained.origin} does not fit {card.model}: {len(unfit)} tensors differ, such as {unfit[0]}. "
            f"Pass --model {pretrained.model or 'with the architecture of these weights'}."
        )
    model.load_state_dict(weights)
    return keeps_head


def imagenet_synsets(table: str = "imagenet_synsets.txt") -> list[str]:
    # Read without importing timm, which takes seconds.
    return importlib.metadata.distribution("timm").locate_file(f"timm/data/_info/{table}").read_text().splitlines()


def _from_file(path: Path, model: str | None) -> Pretrained:
    try:
        with path.open("rb") as raw:
            is_safetensors = raw.read(9)[8:] == b"{"
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as file:
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                card = read_card(file.metadata() or {}, path)
        else:
            weights, card = _unwrap(torch.load(path, map_location="cpu", weights_only=True))
    except UserError:
        raise
    except Exception as error:  # a damaged file raises many kinds
        reason = str(error).split(". ")[0]
        raise UserError(
            f"{path} is not a file of weights ({reason}). Give safetensors, or a saved state_dict."
        ) from None
    weights = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in weights.items()}
    if card is None:
        return Pretrained(str(path), weights)
    # A file from elsewhere must not choose code to import; the run that wrote it has its config beside it.
    trusted = ":" not in card.model or model or any((folder / "config.yaml").exists() for folder in path.parents[:2])
    return Pretrained(str(path), weights, card.model if trusted else OWN_MODEL, card.classes, card.mean, card.std, card)


def _unwrap(content: dict[str, Any]) -> tuple[dict[str, torch.Tensor], Card | None]:
    if "card" in content:  # one of our checkpoints
        return content["ema"] or content["model"], Card(**content["card"])
    return next((content[key] for key in ("model", "state_dict") if isinstance(content.get(key), dict)), content), None


def _from_torchvision(name: str, model: str | None, offline: bool) -> Pretrained:
    from torchvision import models

    family, _, version = name.rpartition(".")
    architecture = family.lower().removesuffix("_weights") or model or "resnet50"
    try:
        choices = models.get_model_weights(architecture).__members__
    except ValueError:
        raise UserError(f"torchvision has no weights for {architecture}. Try ResNet50_Weights.IMAGENET1K_V2.") from None
    if (weights := choices.get(version.upper())) is None:
        raise UserError(f"torchvision has no weights {name}. For {architecture} it has: {', '.join(choices)}.")
    cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    fix = f"Download {weights.url} on a login node, to {cached}."
    if offline and not cached.exists():
        raise UserError(f"{name} is not on disk, and the run is offline. {fix}")
    try:
        state = models.get_model(architecture, weights=weights, progress=False).state_dict()
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get {name}: {error}. {fix}") from None
    transform = weights.transforms()
    return Pretrained(name, dict(state), architecture, imagenet_synsets(), transform.mean, transform.std)


def _from_hub(name: str, offline: bool) -> Pretrained:
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    try:
        description, weights = (
            Path(huggingface_hub.hf_hub_download(name, file, local_files_only=offline))
            for file in ("config.json", "model.safetensors")
        )
    except Exception as error:  # its errors have no common base
        why = "it is not on disk, and the run is offline" if offline else str(error).strip().splitlines()[0]
        raise UserError(
            f"{name} is no folder here, and cannot be had from huggingface.co: {why}. "
            f"Check the name; on a login node, `hf download {name}` puts it on disk."
        ) from None
    facts = read_json(description)
    if "architecture" not in facts:
        raise UserError(f"{name} is not in timm's format. Choose one such as timm/resnet50.a1_in1k.")
    classes = facts.get("label_names") or (imagenet_synsets() if facts.get("num_classes") == 1000 else None)
    mean, std = (facts.get("pretrained_cfg", {}).get(key) for key in ("mean", "std"))
    return Pretrained(name, _from_file(weights, None).weights, facts["architecture"], classes, mean, std)
