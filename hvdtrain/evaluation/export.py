"""Exports a model. The file gets its final name only after another loader has computed the same logits from it."""

import io
import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from hvdtrain import extras
from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.errors import UserError
from hvdtrain.evaluation.library_folders import (
    LogitsFunction,
    open_timm,
    open_transformers,
    write_timm,
    write_transformers,
)
from hvdtrain.evaluation.trained import Trained
from hvdtrain.models.card import Card

TRACED_BATCH = 2
CHECKED_BATCHES = (1, 5)
TOLERANCE = 1e-3  # of the largest logit
NOT_TIMMS = "timm's network of that name may be another. Export to .onnx or .pt2, or train with --model timm/NAME."
ONNX_OPSET = 20
DESCRIPTION_FILE = "hvdtrain.json"  # inside a .pt2
OUTPUTS = {
    CLASSIFICATION: "logits, before the softmax",
    MULTILABEL: "logits, before a sigmoid for each label",
    REGRESSION: "the targets, in their own unit",
}


def description(card: Card) -> dict[str, Any]:
    """All that its user must know, stored inside the file."""
    height, width = card.shape_for(card.crop)
    is_square = height == width
    return {
        "model": card.model,
        "task": card.task,
        "classes": card.classes,
        "input": f"float32, batch x {card.channels} x {height} x {width}, from 0 to 1; it is normalised inside",
        "output": OUTPUTS[card.task],
        "resize_mode": "pad" if card.pad else "squash" if card.squash else "crop",
        "resize": card.resize if is_square and not card.squash else list(card.shape_for(card.resize)),
        "crop": card.crop if is_square else [height, width],
        "interpolation": card.interpolation,
        "mean": card.mean,
        "std": card.std,
        "test_views": card.test_views,
    }


def _traced(model: nn.Module, card: Card) -> torch.export.ExportedProgram:
    example = torch.rand(TRACED_BATCH, card.channels, *card.shape_for(card.crop))
    free_batch = {"images": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Trained(model, card), (example,), dynamic_shapes=free_batch)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this machine
    return program


def _write_pt2(model: nn.Module, card: Card, path: Path) -> None:
    content = io.BytesIO()  # torch's own writer does not say why a write has failed
    torch.export.save(_traced(model, card), content, extra_files={DESCRIPTION_FILE: json.dumps(description(card))})
    path.write_bytes(content.getbuffer())


def _open_pt2(path: Path) -> LogitsFunction:
    return torch.export.load(path).module()


def _write_onnx(model: nn.Module, card: Card, path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports the runtime
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["scores"], "dynamic_shapes": ({0: "batch"},)}
    program = torch.onnx.export(_traced(model, card), dynamo=True, opset_version=ONNX_OPSET, verbose=False, **names)
    assert program
    for name, value in description(card).items():
        program.model.metadata_props[name] = value if isinstance(value, str) else json.dumps(value)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter's own notes may have paths too
    program.save(path)  # weights that one file cannot hold go into a second


def _open_onnx(path: Path) -> LogitsFunction:
    runtime = extras.load("onnxruntime", "ONNX")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # or it would pin threads to cores that are not the job's
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@dataclass(frozen=True)
class ExportFormat:
    loader: str
    write: Callable[[nn.Module, Card, Path], None]
    open: Callable[[Path], LogitsFunction]
    advice: str = "Try another format. A traced model must not draw random numbers, or branch on its values or batch."
    is_folder: bool = False  # which holds the model alone, without test-time augmentation


FORMATS = {
    "onnx": ExportFormat("ONNX Runtime", _write_onnx, _open_onnx),
    "pt2": ExportFormat("torch.export.load", _write_pt2, _open_pt2),
    "timm": ExportFormat("timm.create_model", write_timm, open_timm, NOT_TIMMS, is_folder=True),
    "transformers": ExportFormat(
        "transformers", write_transformers, open_transformers, "Export to .onnx or .pt2.", is_folder=True
    ),
}


class Exported(NamedTuple):
    files: list[Path]
    difference: float  # the largest between its logits and ours


@torch.no_grad()
def export(model: nn.Module, card: Card, export_format: ExportFormat, target: Path) -> Exported:
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            draft = Path(scratch, "folder" if export_format.is_folder else target.name)
            export_format.write(model, card, draft)
            ours = Trained(model, card)
            difference = _check(export_format, export_format.open(draft), ours, card)
            return Exported(_move_into_place(draft, target), difference)
    except UserError:
        raise
    except Exception as error:  # tracers and loaders raise many kinds
        if reason := _failed_write(error):
            raise UserError(f"Cannot write {target}: {reason}. Choose another place.") from None
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        words = " ".join(str(error).split())[:300]
        raise UserError(
            f"{card.model} cannot be exported for {export_format.loader}: {type(error).__name__}: {words} "
            f"Nothing was written. {export_format.advice}"
        ) from None


def _failed_write(error: Exception) -> str | None:
    """The system's reason. safetensors has it only in its message."""
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return os.strerror(int(found[1]))
    return error.strerror if isinstance(error, OSError) else None


def _move_into_place(draft: Path, target: Path) -> list[Path]:
    """A folder's files; or a file, with any that the exporter wrote beside it."""
    if draft.is_dir():
        source = draft
        destination = target
    else:
        source = draft.parent
        destination = target.parent
    destination.mkdir(exist_ok=True)
    return [file.replace(destination / file.name) for file in sorted(source.iterdir())]


def _check(export_format: ExportFormat, exported: LogitsFunction, ours: Trained, card: Card) -> float:
    largest = 0.0
    generator = torch.Generator().manual_seed(0)
    for batch in CHECKED_BATCHES:
        pixels = _test_images(batch, card, generator)
        expected = ours.viewed(card.normalise(pixels.permute(0, 2, 3, 1)))
        if not expected.isfinite().all():
            raise UserError("The model's own logits are not finite, so nothing was written. Use other weights.")
        found = exported(pixels / 255)
        if card.target_std and found.shape == expected.shape:  # so that every unit is held to the same tolerance
            mean = torch.tensor(card.target_mean, dtype=torch.float64)
            found = (found.double() - mean) / torch.tensor(card.target_std)
        difference = float((found - expected).abs().max()) if found.shape == expected.shape else math.inf
        if not difference <= TOLERANCE * float(expected.abs().max()) + _rounding_of_unit(card):
            raise UserError(
                f"In {export_format.loader}, the logits of {card.model} differ from hvdtrain's by {difference:.3g}, "
                f"so nothing was written. {export_format.advice}"
            )
        largest = max(largest, difference)
    return largest


def _rounding_of_unit(card: Card) -> float:
    """In standard deviations. fp32 keeps few digits of a target whose mean is far larger than its spread."""
    ratios = (abs(mean) / std for mean, std in zip(card.target_mean, card.target_std, strict=True))
    return 4 * torch.finfo(torch.float32).eps * max(ratios, default=0)


def _test_images(batch: int, card: Card, generator: torch.Generator) -> torch.Tensor:
    """Blotches with grain. On pure noise, a network gives nearly the same logits for every image."""
    blotches = torch.rand(batch, card.channels, 4, 4, generator=generator)
    smooth = nn.functional.interpolate(blotches, card.shape_for(card.crop), mode="bilinear")
    return (204 * smooth + 51 * torch.rand(smooth.shape, generator=generator)).to(torch.uint8)
