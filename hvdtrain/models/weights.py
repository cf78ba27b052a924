"""Weights to start from or to evaluate, with what their source says of them."""

from dataclasses import dataclass, field
from typing import Any

from hvdtrain.migrations.card import warnings_about
from hvdtrain.models import timm_models
from hvdtrain.models.card import Card
from hvdtrain.models.torch_files import Tensors

BACKBONE = "it is a backbone without a head"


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
    by_name: bool = False  # named on the Hugging Face Hub or at torchvision, and not by a path
    squash: bool = False
    outputs: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the library's arguments for the model
    departure: str = ""  # a sentence on where our preprocessing may differ from that of their own library
    obstacle: str = ""  # why their results would differ from their own library's. They can still be fine-tuned

    def model_for(self, named: str | None) -> str | None:
        """The user's choice wins. But torchvision's network of the same name would drop timm's options."""
        is_namesake = bool(self.options) and f"{timm_models.PREFIX}{named}" == self.model
        return self.model if is_namesake or not named else named

    def options_for(self, model: str) -> dict[str, Any]:
        if self.card:
            return self.card.options_for(model)
        return self.options if model == self.model else {}

    def describe(self) -> list[str]:
        warnings = warnings_about(self.card.average_step, self.step) if self.card else []
        lines = [f"Weights: {self.part}.", *warnings] if self.part else []
        return [*lines, self.departure] if self.departure else lines
