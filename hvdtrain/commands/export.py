"""Exports a model for use without hvdtrain, and checks that the exported model gives the same logits."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from hvdtrain import extras
from hvdtrain.commands.arguments import CLASSES_HELP, Parser, path
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import load, with_bases
from hvdtrain.config.scope import refuse_unused
from hvdtrain.errors import UserError, missing_path
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import read_json
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import show

EPILOG = """MODEL is a run folder, a file such as RUN/best.safetensors, or a name, as for --pretrained.
TARGET is FILE.onnx, FILE.pt2, or a FOLDER for timm or, if the model is one of theirs, for transformers.
If the weights do not record the architecture or the preprocessing, add flags of `hvdtrain train`,
such as --model, --image-size, --mean and --test-views."""
IN_A_FOLDER = {"timm": {"config.json", "model.safetensors"}}
IN_A_FOLDER["transformers"] = IN_A_FOLDER["timm"] | {"preprocessor_config.json"}


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("export MODEL TARGET", __doc__, EPILOG)
    parser.add_argument("--classes", type=path, help=CLASSES_HELP)
    options, words = parser.parse_known_args(arguments)
    if len(words) < 2 or any(word.startswith("-") for word in words[:2]):
        parser.error("Name the model and then the target, before any flag")
    name, typed, *flags = words
    files, overrides = read_flags(flags)
    fixed = {"device": "cpu", "channels_last": False}
    refuse_unused("export", [setting for setting, value in overrides.items() if (setting, value) not in fixed.items()])
    config = load(files, overrides | fixed)
    target = path(typed)
    kind = _kind_of(target, is_folder=typed.endswith("/") or os.path.isdir(target))
    import torch

    torch.set_num_threads(config.asked_threads or torch.get_num_threads())
    from hvdtrain.evaluation import classifier, export
    from hvdtrain.models import pretrained
    from hvdtrain.models.transformers_models import is_transformers

    outputs = OutputFiles({"The target": target / "model.safetensors" if kind == "folder" else target})
    outputs.protect(with_bases(files))
    outputs.protect_weights(name, options.classes)
    source = pretrained.fetch(name, config.model, config.offline, to_score=True)
    loaded = classifier.load(source, config, torch.device("cpu"), options.classes)
    card = loaded.card
    if kind == "folder":
        kind = "transformers" if is_transformers(card.model) else "timm"
        _check_folder(target, IN_A_FOLDER[kind])
    export_format = export.FORMATS[kind]
    show(*loaded.notes)
    if card.test_views != "one" and export_format.is_folder:
        raise UserError(
            f"{kind} has no test-time augmentation, so the folder would not give the metrics of --test-views "
            f"{card.test_views}. Export to .onnx or .pt2, which include it; or pass --test-views one."
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporters' own deprecations
        written, difference = export.export(loaded.model, card, export_format, target)
    sizes = " and ".join(map(str, export.CHECKED_BATCHES))
    loader = export_format.loader
    print(f"Checked with {loader}, on batches of {sizes}: the logits differ from hvdtrain's by {difference:.1g}.")
    if kind == "timm":
        print(f"Wrote {target}. Load it with timm.create_model({f'local-dir:{target}'!r}, pretrained=True).")
    elif kind == "transformers":
        print(f"Wrote {target}. Load it with transformers.AutoModelForImageClassification.from_pretrained.")
    else:
        opset = f", in opset {export.ONNX_OPSET}" if kind == "onnx" else ""
        print(f"Wrote {target}{opset}. Its input is {export.description(card)['input']}.")
        for file in written:
            if file != target:
                print(f"Wrote {file}, which holds its weights. Keep the two files together.")
    return 0


def _kind_of(target: Path, is_folder: bool) -> str:
    """Refuses at once what would fail, or overwrite something else, at the end."""
    if not os.path.isdir(target.parent):
        raise missing_path("The folder", target.parent)
    ending = target.suffix.lower().removeprefix(".")
    if not is_folder and ending in ("onnx", "pt2"):
        if ending == "onnx":
            extras.require("onnx", "ONNX")
        return ending
    if not is_folder and (ending or os.path.lexists(target)):
        raise UserError(f"Cannot export to {target}. Name FILE.onnx, FILE.pt2, or a FOLDER/.")
    _check_folder(target, IN_A_FOLDER["transformers"])
    return "folder"


def _check_folder(target: Path, replaced: set[str]) -> None:
    inside = {entry.name for entry in target.glob("*")}
    if inside and (inside - replaced or "exported_by" not in read_json(target / "config.json")):
        raise UserError(f"{target} holds other files, which are not from an earlier export. Name a new folder.")
