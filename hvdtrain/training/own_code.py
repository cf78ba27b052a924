"""Fingerprints of the user's Python, which no setting describes, so that a resume can say that it has changed."""

import inspect
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from hvdtrain.config import Config
from hvdtrain.models import building
from hvdtrain.models.card import Card

LIBRARIES = ("torch", "torchvision", "builtins")


def fingerprints(config: Config, own: building.OwnModel | None, num_classes: int, *datasets: Any) -> dict[str, str]:
    """`datasets` are those for training and validation, or None."""
    parts = dict(zip(("training transform", "validation transform"), map(_transform, datasets), strict=True))
    if own is not None or ":" in (config.model or ""):
        # The model's code does not depend on the rest of the card.
        card = Card(config.model or building.OWN_MODEL, [""] * num_classes, 0, 0, 0, 0, [], [])
        card = replace(card, model_options=config.model_options)
        parts["model"] = own if isinstance(own, nn.Module) else building.construct(card, config.seed, own)
    return {name: _fingerprint(part) for name, part in parts.items() if part is not None or datasets[0] is not None}


def doubts(then: dict[str, str], now: dict[str, str]) -> list[str]:
    if not (changed := [name for name in now if then.get(name, now[name]) != now[name]]):
        return []
    return [
        f"WARNING: The Python code of the {' and the '.join(changed)} has changed since this run began, so its "
        "result is not that of today's code alone. To try the new code, use a new --run-dir."
    ]


def _transform(dataset: Any) -> Any:
    inner = getattr(dataset, "dataset", None)  # a Subset's
    return getattr(dataset, "transform", None) or getattr(inner, "transform", None)


def _fingerprint(thing: Any) -> str:
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(thing)) + "".join(dict.fromkeys(_sources(thing)))
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _sources(thing: Any) -> Iterator[str]:
    """What `repr` leaves out: the code and the plain attributes of all that is not a library's."""
    code = thing if inspect.isroutine(thing) else type(thing)
    attributes = getattr(thing, "__dict__", {})
    if str(getattr(code, "__module__", "")).partition(".")[0] not in LIBRARIES:
        with suppress(OSError, TypeError):  # typed at a prompt, or compiled
            yield inspect.getsource(code)
        plain = {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}
        yield repr({name: value for name, value in plain.items() if name != "training" and name[0] != "_"})
    inner = list(thing.children()) if isinstance(thing, nn.Module) else []
    if isinstance(steps := attributes.get("transforms"), list | tuple):  # Compose and its like
        inner += steps
    for part in inner + ([attributes["lambd"]] if "lambd" in attributes else []):
        yield from _sources(part)
