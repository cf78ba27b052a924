"""Weights from a run folder, a file, torchvision or the Hugging Face Hub, with what their source says of them."""

import importlib.metadata
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdtrain.config.options import to_options
from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import read_json
from hvdtrain.migrations.card import warnings_about
from hvdtrain.migrations.checkpoint import upgrade_checkpoint
from hvdtrain.migrations.run_folder import best_weights_file
from hvdtrain.models import seen_images, timm_models, torch_files, trust
from hvdtrain.models.building import is_torchvision
from hvdtrain.models.card import IMAGENET, Card, read_weights
from hvdtrain.models.torch_files import Tensors
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state.checkpoints import Checkpoint

TORCHVISION_NAME = re.compile(r"(\w+_Weights\.)?(DEFAULT|IMAGENET\w+)", re.IGNORECASE)
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
IN_A_FOLDER = ("model.safetensors", "pytorch_model.bin")
IN_A_CHECKPOINT = ("published", "model", "ema")  # the first that is there stands for the file
USUAL_CROP_FRACTION = 224 / 256
CHOSEN_BY_THE_RUN = ("num_classes", "img_size", "drop_rate", "drop_path_rate")  # of timm's arguments


@dataclass(frozen=True)
class Pretrained:
    """Whatever the source does not tell is None."""

    origin: str
    weights: Tensors
    model: str | None = None
    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    sides: tuple[int, int] | None = None  # the crop, and the shorter side that it is cut from
    interpolation: str | None = None
    card: Card | None = None
    step: int = 0
    part: str = ""  # which of the file's weights these are
    by_name: bool = False  # a hub's or torchvision's, and not a path
    squash: bool = False
    outputs: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # timm's arguments for the model

    def options_for(self, model: str) -> dict[str, Any]:
        if self.card:
            return self.card.options_for(model)
        return self.options if model == self.model else {}

    def describe(self) -> list[str]:
        warnings = warnings_about(self.card.average_step, self.step) if self.card else []
        return [f"Weights: {self.part}.", *warnings] if self.part else []


def check_name(name: str) -> None:
    """Refuses what is neither there, nor a name that could be downloaded."""
    could_be_path = name.endswith(FILE_SUFFIXES) or Path(name).parent.is_dir()
    if not (_locate(name) or TORCHVISION_NAME.fullmatch(name) or (HUB_NAME.fullmatch(name) and not could_be_path)):
        examples = "Weights can also be named: timm/resnet50.a1_in1k, ResNet50_Weights.IMAGENET1K_V2."
        raise UserError(f"{missing_path('The model', Path(os.path.expanduser(name)))} {examples}")


def fetch(name: str, model: str | None, offline: bool) -> Pretrained:
    """`model` is the one that the user has named."""
    check_name(name)
    run = None
    if located := _locate(name):
        source = _from_file(*located)
        run = RunFolder.holding(located[0])
        source = _as_published(source, located[0].name, model)
    elif TORCHVISION_NAME.fullmatch(name):
        source = _from_torchvision(name, model, offline)
    else:
        source = _from_hub(name, offline)
    trust.check_model_name(source.model or "", model, source.origin, run if source.card else None)
    return replace(source, by_name=not located, card=source.card and seen_images.added_to(source.card, run))


def imagenet_synsets(table: str = "imagenet_synsets.txt") -> list[str]:
    # Read without importing timm, which takes seconds.
    return importlib.metadata.distribution("timm").locate_file(f"timm/data/_info/{table}").read_text().splitlines()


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


def _from_file(path: Path, key: str | None = None) -> Pretrained:
    try:
        with path.open("rb") as raw:
            is_safetensors = raw.read(9)[8:] == b"{"
        source = _from_safetensors(path) if is_safetensors else _from_torch_file(path, key)
        beside = read_json(path.with_name("config.json")) if path.name in IN_A_FOLDER else {}
        return _with_timm_config(source, beside) if "architecture" in beside else source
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
    if key not in found:
        raise UserError(f"{path} has no weights under {key}. It has: {', '.join(found)}.")
    others = " or ".join(f"{path.name}#{other}" for other in found if other not in (key, ""))
    part = f"those under {key}" + (f" (for others, name {others})" if others else "")
    return _with_arguments(Pretrained(str(path), found[key], part=part if key else ""), torch_files.arguments(content))


def _from_checkpoint(path: Path, checkpoint: Checkpoint, key: str | None) -> Pretrained:
    best = checkpoint["best"]
    if key == "best" and best["weights"]:
        return _with_card(path, best["weights"], Card(**best["card"]), best["step"])
    found = [name for name in IN_A_CHECKPOINT if checkpoint.get(name)]
    key = key or found[0]
    if key not in found:
        raise UserError(f"{path} has no weights under {key}. It has: {', '.join(found)}.")
    card = Card(**checkpoint["card"])
    if key == "model":
        card = replace(card, average_step=None)
    return _with_card(path, checkpoint[key], card, checkpoint["step"])


def _with_card(path: Path, weights: Tensors, card: Card, step: int) -> Pretrained:
    part = f"those saved at step {step}" if card.average_step is None else f"the EMA at step {step}"
    source = Pretrained(str(path), weights, card.model, card.classes, card=card, step=step, part=part)
    if not card.prepares_images:
        return source
    source = replace(source, mean=card.mean, std=card.std, sides=(card.crop, card.resize))
    return replace(source, interpolation=card.interpolation, squash=card.squash)


def _with_timm_config(source: Pretrained, config: dict[str, Any]) -> Pretrained:
    outputs = config.get("num_classes")
    classes = config.get("label_names") or (imagenet_synsets() if outputs == 1000 else None)
    if not classes and (outputs or 0) > 10_000:
        classes = timm_models.imagenet_classes(config["num_classes"])
    source = Pretrained(source.origin, source.weights, classes=classes and list(map(str, classes)), outputs=outputs)
    told = {"crop_pct": None} | config.get("pretrained_cfg", config)
    return _with_arguments(source, told | {"arch": config["architecture"], "model_kwargs": config.get("model_args")})


def _with_arguments(source: Pretrained, told: dict[str, Any]) -> Pretrained:
    """`told` is in the words of timm, or of torchvision's training script."""
    if isinstance(name := told["arch"], str):
        source = replace(source, model=name if ":" in name else name.partition(".")[0])
    if source.model and "crop_pct" in told:  # only timm has that word
        given = dict(told.get("model_kwargs") or {})
        options = to_options({key: value for key, value in given.items() if key not in CHOSEN_BY_THE_RUN})
        source = replace(source, model=timm_models.model_for(source.model, options), options=dict(options))
        source = replace(source, squash=told.get("crop_mode") == "squash")
    if told.get("val_crop_size"):  # torchvision's script always normalises so
        source = replace(source, mean=IMAGENET[0], std=IMAGENET[1])
    if told.get("mean") and told.get("std"):
        source = replace(source, mean=list(map(float, told["mean"])), std=list(map(float, told["std"])))
    crop = told.get("val_crop_size") or told.get("img_size") or told.get("input_size")
    if isinstance(crop := crop[-1] if isinstance(crop, list | tuple) and crop else crop, int):
        resize = told.get("val_resize_size") or crop / (told.get("crop_pct") or USUAL_CROP_FRACTION)
        source = replace(source, sides=(crop, max(crop, int(resize))))
    if told.get("interpolation") in ("bilinear", "bicubic"):
        source = replace(source, interpolation=told["interpolation"])
    return source


def _from_torchvision(name: str, model: str | None, offline: bool) -> Pretrained:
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
    return _as_published(Pretrained(name, dict(state)), cached.name, architecture)


def _as_published(source: Pretrained, file_name: str, model: str | None) -> Pretrained:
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
    sides = (prepare.crop_size[0], prepare.resize_size[0])
    described = (model, imagenet_synsets(), mean, std, sides, prepare.interpolation.value)
    return Pretrained(source.origin, source.weights, *described)


def _from_hub(name: str, offline: bool) -> Pretrained:
    import huggingface_hub.utils

    def download(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file, local_files_only=offline))

    huggingface_hub.utils.disable_progress_bars()
    try:
        description = download("config.json")
        try:
            weights = download(IN_A_FOLDER[0])
        except huggingface_hub.utils.EntryNotFoundError:
            weights = download(IN_A_FOLDER[1])
    except Exception as error:  # its errors have no common base
        why = "it is not on disk, and the run is offline" if offline else str(error).strip().splitlines()[0]
        raise UserError(
            f"{name} is no folder here, and cannot be had from huggingface.co: {why}. "
            f"Check the name; on a login node, `hf download {name}` puts it on disk."
        ) from None
    if "architecture" not in read_json(description):
        raise UserError(f"{name} is not in timm's format. Choose one such as timm/resnet50.a1_in1k.")
    return replace(_from_file(weights), origin=name)
