"""What must travel with weights for them to be of use, and model.safetensors, which carries both."""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hvdtrain.components.factories import GIVEN_IN_PYTHON
from hvdtrain.config.tasks import CLASSIFICATION, TaskName
from hvdtrain.config.values import Shape, width_for
from hvdtrain.credentials import without_credentials
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, named_in_utf8
from hvdtrain.migrations.card import upgrade_card
from hvdtrain.migrations.readings import READING_VERSION
from hvdtrain.models.transformers_models import is_transformers
from hvdtrain.runtime.state.modules import State, from_text, to_text

FORMAT_VERSION = 2
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])  # mean and deviation
PREPROCESSING = ("resize", "crop", "mean", "std")
# These tell who was in the data, so no weights file has them.
PRIVATE = ("trained_images", "held_out_images", "held_out_rows")


@dataclass(frozen=True)
class Card:
    """Files store it, so a new field needs a value in migrations/card.py."""

    model: str
    classes: list[str]  # or the names of the labels, or of the targets
    channels: int
    image_size: int  # the height that the model was built for; 0 if it was given float tensors as they came
    resize: int  # to evaluate: resize the shorter side to this, antialiased,
    crop: int  # cut out the centre,
    mean: list[float]  # and normalise values between 0 and 1
    std: list[float]
    trained_on: str = ""  # the data set's fingerprint
    val_holdout: float = 0  # with split_seed, these gave the hold-out of a run that lists no held_out_rows
    seed: int = 0
    reading_version: int = READING_VERSION  # of the rules by which its files gave that fingerprint
    trained_images: str = ""  # their identities, also those of the weights that the run started from, in base64
    held_out_images: str = ""
    held_out_rows: str = ""
    held_out_by: str = ""  # content or position, if that rule gives those rows again; otherwise list
    trained_on_more: bool = False  # on images of these classes that trained_images lacks
    interpolation: str = "bilinear"
    average_step: int | None = None  # for an EMA: the mean step of the weights in it
    model_options: dict[str, Any] = field(default_factory=dict)  # for the model's factory
    test_views: str = "one"  # of each image, over which the logits are averaged
    squash: bool = False  # whether both sides are resized to `resize`, and not only the shorter
    blur_pool: str = "off"
    tensor_shape: list[int] = field(default_factory=list)  # of an input, if it was given float tensors
    reference_logits: list[list[float]] = field(default_factory=list)  # of a user's model: see behaviour.py
    reference_gradients: list[list[float]] = field(default_factory=list)
    task: TaskName = CLASSIFICATION
    target_mean: list[float] = field(default_factory=list)  # in regression, the model gives (target - mean) / std
    target_std: list[float] = field(default_factory=list)
    aspect: float = 1  # the width over the height, for each of the sides above
    pad: bool = False  # whether the whole image is fitted into the crop, and the rest is black
    split_seed: int = 0
    folds: int = 0
    fold: int = 0

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Samples x height x width x channels, as the loader makes them, to the model's input."""
        images = images.permute(0, 3, 1, 2)
        if images.dtype != torch.uint8:
            return images
        if images.shape[1] > self.channels:
            images = in_grey(images)
        mean, std = _constants(tuple(self.mean), tuple(self.std), images.device)
        return images.expand(-1, self.channels, -1, -1).to(torch.float32, copy=True).sub_(mean).div_(std)

    def as_stored(self) -> dict[str, Any]:
        return asdict(self) | {"model_options": without_credentials(self.model_options)}

    def without_image_lists(self) -> "Card":
        return replace(self, trained_images="", held_out_images="")

    def options_for(self, model: str) -> dict[str, Any]:
        """Those that rebuild these weights' model; none for another. An object may since have been given a name."""
        return self.model_options if self.model in (model, GIVEN_IN_PYTHON) else {}

    @property
    def prepares_images(self) -> bool:
        return self.image_size > 0

    @property
    def rounds_crop_down(self) -> bool:
        """Where the margins are uneven, transformers leaves the smaller one at the top and the left."""
        return is_transformers(self.model)

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """Of one image in training, and of one in validation."""
        if self.tensor_shape:
            return [tuple(self.tensor_shape)]
        return [(self.channels, *self.shape_for(side)) for side in (self.image_size or self.crop, self.crop)]

    def shape_for(self, side: int) -> Shape:
        return side, width_for(side, self.aspect)

    @property
    def built_for(self) -> Shape:
        return self.shape_for(self.image_size) if self.image_size else (0, 0)

    @property
    def statistics(self) -> str:
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean} and std {std}"

    @property
    def preprocessing(self) -> str:
        resize, crop = ("{} x {}".format(*self.shape_for(side)) for side in (self.resize, self.crop))
        if self.pad:
            return f"{self.interpolation} resize to fit {crop}, padded with black, {self.statistics}"
        if not self.squash:
            resize = str(self.resize) if self.aspect == 1 else f"cover {resize}"
        crop = str(self.crop) if self.aspect == 1 else crop
        return f"{self.interpolation} resize to {resize}, crop of {crop}, {self.statistics}"

    def with_resize_mode(self, mode: str | None) -> "Card":
        if not mode:
            return self
        resize = self.resize if mode == "crop" else self.crop
        return replace(self, squash=mode == "squash", pad=mode == "pad", resize=resize)


def in_grey(images: torch.Tensor) -> torch.Tensor:
    red, green, blue = images[:, :3].split(1, dim=1)
    return red * 0.299 + green * 0.587 + blue * 0.114


def for_channels(statistic: list[float], channels: int) -> list[float]:
    """A grey model takes the average of a colour model's means or deviations, as in timm."""
    return [sum(statistic) / len(statistic)] if channels == 1 else statistic


# The other fields are stored as JSON.
PLAIN_TEXT = {field.name for field in fields(Card) if field.type in (str, TaskName)}


@cache
def _constants(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Cached, since copying a new tensor to a GPU waits for it."""
    return torch.tensor([mean, std], device=device).mul(255).view(2, -1, 1, 1)


def write_weights(path: Path, weights: State, card: Card, step: int) -> None:
    facts: dict[str, Any] = card.as_stored() | ({} if card.prepares_images else dict.fromkeys(PREPROCESSING))
    metadata = {name: value if name in PLAIN_TEXT else json.dumps(value) for name, value in facts.items()}
    metadata = {name: text for name, text in metadata.items() if name not in PRIVATE}
    if extra_state := {name: value for name, value in weights.items() if not isinstance(value, torch.Tensor)}:
        metadata["extra_state"] = to_text(extra_state)
    tensors = _unshared({name: tensor for name, tensor in weights.items() if isinstance(tensor, torch.Tensor)})
    metadata |= {
        "format": "pt",
        "format_version": str(_format_of(card)),
        "step": str(step),
        "crc32": _checksum(tensors),
    }
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def _format_of(card: Card) -> int:
    """A release that knows only the first would take any weights for a classifier of square crops."""
    return 1 if card.task == CLASSIFICATION and card.aspect == 1 and not card.pad else FORMAT_VERSION


def read_weights(path: Path) -> tuple[State, Card | None, int]:
    """Any safetensors file; and if it is ours, its card and its step."""
    with named_in_utf8(path) as name, safetensors.safe_open(name, "pt") as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        metadata = file.metadata() or {}
    if not (card := _read_card(metadata, path)):
        return weights, None, 0
    if "crc32" in metadata and metadata["crc32"] != _checksum(weights):
        raise UserError(
            f"{path} is damaged: its tensors fail their checksum. Copy it again, or use a checkpoint. "
            "If you changed them on purpose, drop crc32 from its metadata."
        )
    extra_state = from_text(metadata["extra_state"]) if "extra_state" in metadata else {}
    return weights | extra_state, card, int(metadata.get("step", 0))


def step_of(path: Path) -> int | None:
    """Of a file of ours; None where it is absent or unreadable."""
    step = _metadata(path).get("step")
    return None if step is None else int(step)


def _metadata(path: Path) -> dict[str, str]:
    try:
        with named_in_utf8(path) as name, safetensors.safe_open(name, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tied weights, so each name gets memory of its own."""
    seen = set()
    separate = {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.detach().to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    return separate


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _read_card(metadata: dict[str, Any], path: Path) -> Card | None:
    if "classes" not in metadata or "format_version" not in metadata:
        return None
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer hvdtrain. Upgrade to use it.")
    stored = {field.name: metadata[field.name] for field in fields(Card) if field.name in metadata}
    return Card(
        **upgrade_card({name: text if name in PLAIN_TEXT else json.loads(text) for name, text in stored.items()})
    )
