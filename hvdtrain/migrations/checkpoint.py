"""Checkpoints of format 1, in which one record held all the state besides the tensors."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import torch

from hvdtrain.credentials import without_credentials
from hvdtrain.files import named_in_utf8
from hvdtrain.migrations.card import upgrade_card
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.gradients.cut import Cut, divide_up
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import FORMAT_VERSION, Checkpoint

INFLATED_TOP1 = "val_top1_with_leakage"
UNKNOWN_CONTENT = {"data_content": {"digest": "", "without_rows": []}}


def upgrade_on_ranks(world: World, stored: Checkpoint, run: RunFolder) -> Checkpoint:
    """For a resume. Rank 0 alone looks for what the run folder has to add."""
    if stored["format_version"] == FORMAT_VERSION:
        return upgrade_checkpoint(stored)
    return world.on_root(lambda: upgrade_checkpoint(stored, run), "checkpoint.upgraded")


def upgrade_checkpoint(stored: Checkpoint, run: RunFolder | None = None) -> Checkpoint:
    """Without the run folder, it serves as weights but not for a resume."""
    if stored["format_version"] == 1:
        stored = _from_format_1(stored, run)
    best = stored["best"]
    best_card = upgrade_card(best["card"]) if best["card"] else {}
    return UNKNOWN_CONTENT | stored | {"card": upgrade_card(stored["card"]), "best": best | {"card": best_card}}


def without_inflated_best(checkpoint: Checkpoint, excludes_images: bool) -> Checkpoint:
    """Earlier releases also validated on training images. Their best weights stay only until the next validation."""
    if not excludes_images or INFLATED_TOP1 in checkpoint["validation"]["metrics"]:
        return checkpoint
    return checkpoint | {
        "best": checkpoint["best"] | {"value": None, "main_value": None},
        "early_stopping": {"best_value": None, "stale_validations": 0},
    }


def _from_format_1(stored: Checkpoint, run: RunFolder | None) -> Checkpoint:
    state = stored["state"]
    kept = ("step", "world_size", "survivor", "config", "card", "data")
    return {
        "format_version": FORMAT_VERSION,
        **{name: stored[name] for name in kept if name in stored},
        **_replica(stored),
        "ranks": [_replica(each) for each in stored["ranks"]],
        "published": _published(stored),
        "validation": {"step": state["validated_step"], "metrics": state["validation"]},
        "best": _best(stored, run),
        "early_stopping": {
            "best_value": state.get("best_regular_value", state["best_top1"]),
            "stale_validations": state.get("stale_validations", 0),
        },
        "hooks": _hooks(state),
        "monitor": {"has_learned": state.get("has_learned", False), "warning": state.get("at_chance")},
        "skipped_images": {"rows": state["skipped_rows"]},
        "metrics_log": {"lines": _count_lines(run.metrics, state["metrics_bytes"]) if run else 0},
        "reporter": {"images_per_second": state["images_per_second"]},
        "hardware": {
            "hardware": state["hardware"],
            "threads": state["threads"],
            "recomputes": False,
            "has_spare_memory": state["roomy"],
        },
        "cut": _cut(stored),
        "code": {"fingerprints": state.get("own_code", {}), "changed_at": state.get("code_changed_at", [])},
        "fails_on_channels_last": state.get("fails_on_channels_last", False),
    }


def _cut(stored: Checkpoint) -> dict[str, Any]:
    """Each rank's batch was seeded and mixed as one, and was split into calls. Rank 0's statistics were the run's."""
    samples = min(stored["config"]["global_batch_size"], stored["data"]["train_samples"])
    call_size = stored["state"]["batch_size"]
    has_statistics = any(name.endswith("running_mean") for name in stored["model"])
    cut = Cut(
        samples=samples,
        count=stored["world_size"],
        size=divide_up(samples, stored["world_size"]),
        call_size=call_size,
        trains_batch_norm=has_statistics and call_size > 1 and not stored["config"]["freeze_backbone"],
        combines_statistics=False,
    )
    return asdict(cut)


def _replica(stored: dict[str, Any]) -> dict[str, Any]:
    return {"loss": stored.get("loss", {})} | {name: stored[name] for name in ("model", "ema", "optimizer", "scaler")}


def _published(stored: Checkpoint) -> dict[str, Any]:
    if "published" in stored:
        return stored["published"]
    return stored["ema"] or stored["model"]


def _hooks(state: dict[str, Any]) -> dict[str, Any]:
    hooks = state.get("hooks", {})
    calls = [hook["latest"]["after_step"]["step"] for hook in hooks.values() if "after_step" in hook["latest"]]
    return {
        "states": {name: hook["state"] for name, hook in hooks.items()},
        "called_after_step": max(calls, default=0),
        "has_ended_run": state.get("ended_by") == "hook",
        "freezing": {"requires_grad": {}, "training": {}},
    }


def _best(stored: Checkpoint, run: RunFolder | None) -> dict[str, Any]:
    state = stored["state"]
    asked_for = stored["config"].get("best_by", "val_top1").removeprefix("min:").removeprefix("max:")
    is_shipped = f"val_{asked_for}" in state["validation"]
    by = state.get("best_by") or (f"val_{asked_for}" if is_shipped else asked_for)
    weights, card = _best_weights(stored, run)
    if not weights:
        return {"by": by, "step": None, "value": None, "main_value": None, "weights": {}, "card": {}}
    options = without_credentials(card.get("model_options", {}))
    return {
        "by": by,
        "step": state["best_step"],
        "value": state.get("best_value", state["best_top1"]),
        "main_value": state["best_top1"],
        "weights": weights,
        "card": card | {"trained_images": "", "held_out_images": "", "model_options": options},
    }


def _best_weights(stored: Checkpoint, run: RunFolder | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """With their card. They lay only in the checkpoint of their step, and in best.safetensors if there was one."""
    step = stored["state"]["best_step"]
    if step is None or run is None:
        return {}, {}
    path = run.checkpoint(step)
    if path.exists() and checkpoints.is_intact(path):
        of_best = torch.load(path, map_location="cpu", weights_only=True)
        if weights := _published(of_best):
            return weights, of_best["card"]
    with (
        suppress(OSError, safetensors.SafetensorError),
        named_in_utf8(run.best_weights) as best,
        safetensors.safe_open(best, "pt") as file,
    ):
        metadata = file.metadata() or {}
        if metadata.get("step") == str(step):
            card = stored["card"] | {"average_step": json.loads(metadata.get("average_step", "null"))}
            return {name: file.get_tensor(name).clone() for name in file.keys()}, card  # noqa: SIM118 (not a dict)
    return {}, {}


def _count_lines(path: Path, length: int) -> int:
    with suppress(OSError), path.open("rb") as file:
        return file.read(length).count(b"\n")
    return 0
