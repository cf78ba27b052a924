"""Reads what any trainer gave to torch.save, without importing or running anything that the file names."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hvdtrain.errors import UserError

Tensors = dict[str, torch.Tensor]
USUAL_KEYS = ("model", "state_dict", "model_state_dict")
MAX_DEPTH = 3


class _Opaque(list[Any]):
    """Stands in for an object of the trainer's, and forgets what it is given."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Settings:
    """Stands in for a Namespace or a kind of dict. torch fills only plain mappings, so it turns into one."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def load(path: Path) -> Any:
    foreign = ["argparse.Namespace"]  # torch cannot list those of a file from before it wrote zips
    if is_zip := zipfile.is_zipfile(path):
        _check_records(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [
        (_Settings if re.search("(?i)namespace|dict|config|cfg", name) else _Opaque, name) for name in foreign
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if not is_zip:
            raise
        raise UserError(
            f"{path} cannot be read without running its code: {', '.join(sorted(foreign)[:5]) or 'pickle'}. "
            "Load it in the project that wrote it, and save model.state_dict() alone."
        ) from None


def state_dicts(content: Any, path: Path) -> dict[str, Tensors]:
    """Each set of weights by the keys that lead to it, the likeliest first."""
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a pickled object, whose code is not run. Save model.state_dict() instead.")
    if not (found := dict(_search(content, ()))):
        keys = ", ".join(map(str, list(content)[:10]))
        raise UserError(f"{path} holds no state_dict under its keys ({keys}). Save model.state_dict() in it.")

    def unlikeliness(key: str) -> tuple[bool, bool, int]:
        return is_ema(key), key.rpartition(".")[2] not in USUAL_KEYS, -len(found[key])

    return {key: found[key] for key in sorted(found, key=unlikeliness)}


def is_ema(key: str) -> bool:
    return "ema" in re.split(r"[._]", key.lower())


def arguments(content: dict[Any, Any]) -> dict[str, Any]:
    """The flags that the scripts of torchvision and timm keep beside the weights."""
    saved = content.get("args")
    flags = (saved or getattr(saved, "__dict__", {})) if isinstance(saved, dict) else {}
    return dict(flags) | {"arch": content.get("arch") or flags.get("arch") or flags.get("model")}


def _search(content: dict[Any, Any], keys: tuple[str, ...]) -> Iterator[tuple[str, Tensors]]:
    named = {name: value for name, value in content.items() if isinstance(name, str)}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    if any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in tensors.values()):
        yield ".".join(keys), tensors
    for name, value in named.items():
        if isinstance(value, dict) and "optim" not in name and len(keys) < MAX_DEPTH:
            yield from _search(value, (*keys, name))


def _check_records(path: Path) -> None:
    """torch writes a checksum for each, unless told not to, but checks none."""
    with zipfile.ZipFile(path) as archive:
        if any(record.CRC for record in archive.infolist()) and (bad := archive.testzip()):
            raise UserError(f"{path} is damaged: {bad} fails its checksum. Copy it again, or use another checkpoint.")
