"""Finds weights in a run folder, in a file, at torchvision or on the Hugging Face Hub."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import read_json
from hvdtrain.migrations.checkpoint import upgrade_checkpoint
from hvdtrain.migrations.run_folder import best_weights_file
from hvdtrain.models import seen_images, torch_files, trust
from hvdtrain.models.card import Card, read_weights
from hvdtrain.models.foreign import from_mmpretrain, from_timm, from_torchvision, from_transformers, hub
from hvdtrain.models.model_names import is_users
from hvdtrain.models.torch_files import Tensors
from hvdtrain.models.weights import Pretrained
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state.checkpoints import Checkpoint

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
IN_A_FOLDER = ("model.safetensors", "pytorch_model.bin")
CONFIG = "config.json"
IN_A_CHECKPOINT = ("published", "model", "ema")  # the first that is there stands for the file


def check_name(name: str) -> None:
    """Refuses what is neither there, nor a name that could be downloaded."""
    could_be_path = name.endswith(FILE_SUFFIXES) or Path(name).parent.is_dir()
    is_hub_name = HUB_NAME.fullmatch(name) and not could_be_path
    if not (_locate(name) or from_torchvision.NAME.fullmatch(name) or is_hub_name):
        examples = "Weights can also be named: timm/resnet50.a1_in1k, ResNet50_Weights.IMAGENET1K_V2."
        raise UserError(f"{missing_path('The model', Path(os.path.expanduser(name)))} {examples}")


def fetch(name: str, model: str | None, offline: bool, to_score: bool = False) -> Pretrained:
    """`model` is the one that the user has named. Weights that are fetched `to_score` must work without training."""
    check_name(name)
    run = None
    if located := _locate(name):
        path, key = located
        run = RunFolder.holding(path)
        source = from_torchvision.as_published(_from_file(path, key), path.name, model)
        if path.name in IN_A_FOLDER:
            source = _with_config(source, path.parent, model)
    elif from_torchvision.NAME.fullmatch(name):
        source = from_torchvision.download(name, model, offline)
    else:
        source = _from_hub(name, model, offline, to_score)
    if to_score:
        _refuse_obstacle(source, model)
    trust.check_model_name(source.model or "", model, source.origin, run if source.card else None)
    return replace(source, by_name=not located, card=source.card and seen_images.added_to(source.card, run))


def files_of(name: str) -> list[Path]:
    """Those of the user's that `fetch` reads: the weights, and any description beside them."""
    if not (located := _locate(name)):
        return []
    path, _ = located
    descriptions = (CONFIG, from_transformers.PROCESSOR) if path.name in IN_A_FOLDER else ()
    return [path, *map(path.with_name, descriptions)]


def _refuse_obstacle(source: Pretrained, model: str | None) -> None:
    """A model of the user's may well do what ours cannot."""
    if source.obstacle and not is_users(model or ""):
        raise UserError(
            f"{source.origin} cannot be evaluated or exported, because {source.obstacle}. "
            "Fine-tune it first, with `hvdtrain train --config finetune.yaml --pretrained`."
        )


def _locate(name: str) -> tuple[Path, str | None] | None:
    """The file, and the key that FILE#KEY chooses in it."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if not (files := [path / each for each in IN_A_FOLDER if (path / each).exists()]):
            raise UserError(f"{path} has no model.safetensors. Name a run that has saved, or a file of weights.")
        return files[0], None
    if path.exists():
        return path, None
    if (run := RunFolder.holding(path)) and path.name == run.best_weights.name and (best := best_weights_file(run)):
        return best, None
    file, _, key = str(path).rpartition("#")
    return (Path(file), key) if os.path.isfile(file) else None


def _from_hub(name: str, model: str | None, offline: bool, to_score: bool) -> Pretrained:
    """The weights come last, so that a refusal costs no long download."""
    config = hub.download(name, [CONFIG], offline)
    told = read_json(config)
    if from_transformers.is_its_config(told):
        hub.download_if_there(name, from_transformers.PROCESSOR, offline)
    elif not from_timm.is_its_config(told):
        raise UserError(
            f"{name} is in the format of neither timm nor transformers. Choose one such as timm/resnet50.a1_in1k."
        )
    source = _with_config(Pretrained(name, {}), config.parent, model)
    if to_score:
        _refuse_obstacle(source, model)
    return replace(source, weights=_from_file(hub.download(name, IN_A_FOLDER, offline)).weights)


def _with_config(source: Pretrained, folder: Path, model: str | None) -> Pretrained:
    config = read_json(folder / CONFIG)
    bare = Pretrained(source.origin, source.weights)
    try:
        if from_timm.is_its_config(config):
            return from_timm.with_config(bare, config)
        if from_transformers.is_its_config(config) and not source.card and not is_users(model or ""):
            return from_transformers.with_config(bare, config, folder)
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        reason = str(error).split(". ")[0]
        raise UserError(f"The description of {source.origin} cannot be used ({reason}). Check {folder}.") from None
    return source


def _from_file(path: Path, key: str | None = None) -> Pretrained:
    try:
        with path.open("rb") as raw:
            is_safetensors = raw.read(9)[8:] == b"{"
        return _from_safetensors(path) if is_safetensors else _from_torch_file(path, key)
    except UserError:
        raise
    except Exception as error:  # a damaged file raises many kinds
        reason = str(error).split(". ")[0]
        raise UserError(
            f"{path} is damaged, or not a file of weights ({reason}). Give safetensors, or a saved state_dict."
        ) from None


def _from_safetensors(path: Path) -> Pretrained:
    weights, card, step = read_weights(path)
    return _with_card(path, weights, card, step) if card else Pretrained(str(path), weights)


def _from_torch_file(path: Path, key: str | None) -> Pretrained:
    content = torch_files.load(path)
    if "card" in content and "format_version" in content:
        return _from_checkpoint(path, upgrade_checkpoint(content), key)
    found = torch_files.state_dicts(content, path)
    key = key or next(iter(found))
    _check_key(path, key, found)
    others = " or ".join(f"{path.name}#{other}" for other in found if other not in (key, ""))
    part = f"those under {key}" + (f" (for others, name {others})" if others else "")
    source = Pretrained(str(path), found[key], part=part if key else "")
    if from_mmpretrain.is_its_checkpoint(content, source.weights):
        return from_mmpretrain.with_meta(source, content["meta"])
    arguments = torch_files.arguments(content)
    if from_timm.are_its_arguments(arguments):
        return from_timm.with_arguments(source, arguments)
    return from_torchvision.with_arguments(source, arguments)


def _from_checkpoint(path: Path, checkpoint: Checkpoint, key: str | None) -> Pretrained:
    best = checkpoint["best"]
    if key == "best" and best["weights"]:
        return _with_card(path, best["weights"], Card(**best["card"]), best["step"])
    found = [name for name in IN_A_CHECKPOINT if checkpoint.get(name)]
    key = key or found[0]
    _check_key(path, key, found)
    card = Card(**checkpoint["card"])
    if key == "model":
        card = replace(card, average_step=None)
    return _with_card(path, checkpoint[key], card, checkpoint["step"])


def _check_key(path: Path, key: str, found: Collection[str]) -> None:
    if key not in found:
        raise UserError(f"{path} has no weights under {key}. It has: {', '.join(found)}.")


def _with_card(path: Path, weights: Tensors, card: Card, step: int) -> Pretrained:
    part = f"those saved at step {step}" if card.average_step is None else f"the EMA at step {step}"
    source = Pretrained(str(path), weights, card.model, card.classes, card=card, step=step, part=part)
    if not card.prepares_images:
        return source
    source = replace(source, mean=card.mean, std=card.std, sides=(card.crop, card.resize))
    return replace(source, interpolation=card.interpolation, squash=card.squash)
