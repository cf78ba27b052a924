"""What must travel with weights for them to be of use, and model.safetensors, which carries both."""

import json
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Card:
    """Files store it: a new field needs a default that is true of the files written without it."""

    model: str
    classes: list[str]
    channels: int
    image_size: int  # the side that the model was built for
    resize: int  # to evaluate: resize the shorter side to this, bilinear and antialiased,
    crop: int  # cut out the centre,
    mean: list[float]  # and normalise values between 0 and 1
    std: list[float]
    trained_on: str = ""  # the data set's fingerprint
    val_holdout: float = 0  # with the seed, these gave the hold-out of a run that lists no held_out_rows
    seed: int = 0
    trained_images: str = ""  # their identities, also those of the weights that the run started from, in base64
    held_out_images: str = ""
    held_out_rows: str = ""
    trained_on_more: bool = False  # on images of these classes that trained_images lacks

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Samples x height x width x channels, as the loader makes them, to the model's input."""
        images = images.permute(0, 3, 1, 2)
        if images.dtype != torch.uint8:
            return images
        if images.shape[1] > self.channels:
            images = sum(
                images[:, channel : channel + 1] * weight for channel, weight in enumerate((0.299, 0.587, 0.114))
            )  # type: ignore[assignment]
        mean, std = _constants(tuple(self.mean), tuple(self.std), images.device)
        return images.expand(-1, self.channels, -1, -1).to(torch.float32, copy=True).sub_(mean).div_(std)


PLAIN_TEXT = {field.name for field in fields(Card) if field.type is str}  # the other fields are stored as JSON


@cache
def _constants(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Cached, since copying a new tensor to a GPU waits for it."""
    return torch.tensor([mean, std], device=device).mul(255).view(2, -1, 1, 1)


def write_weights(path: Path, weights: dict[str, torch.Tensor], card: Card, step: int) -> None:
    metadata = {name: value if name in PLAIN_TEXT else json.dumps(value) for name, value in asdict(card).items()}
    metadata |= {"format": "pt", "format_version": str(FORMAT_VERSION), "step": str(step)}
    tensors = {name: tensor.contiguous() for name, tensor in weights.items() if isinstance(tensor, torch.Tensor)}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read_card(metadata: dict[str, Any], path: Path) -> Card | None:
    if "classes" not in metadata or "format_version" not in metadata:
        return None
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer hvdtrain. Upgrade to use it.")
    stored = {field.name: metadata[field.name] for field in fields(Card) if field.name in metadata}
    return Card(**{name: text if name in PLAIN_TEXT else json.loads(text) for name, text in stored.items()})
