"""The user's Python, which no setting describes. A run keeps its source, and a resume can say that it has changed."""

import inspect
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

from hvdtrain.config import Config
from hvdtrain.config.parts import is_users_file
from hvdtrain.errors import unwritable_run_dir
from hvdtrain.files import write_text
from hvdtrain.models import building
from hvdtrain.models.card import Card
from hvdtrain.training.supplied import Supplied

LIBRARIES = ("torch", "torchvision", "builtins")
MAX_DEPTH = 20
Plain = int | float | str


@dataclass(frozen=True)
class Code:
    fingerprint: str
    source: str  # without the values around it, which may be secrets


def survey(config: Config, supplied: Supplied, of_run: Card) -> dict[str, Code]:
    of_hooks = _code_of([type(hook) for hook in supplied.hooks]).source
    found = {"hooks": Code(_hash(of_hooks), of_hooks)}  # the values around them are their state
    for part in supplied.parts(config):
        if part.is_own:
            given = getattr(supplied, part.kind)
            found[part.kind] = _code_of(part.factory if given is None else given)
    for name, data in (("training transform", supplied.train_data), ("validation transform", supplied.val_data)):
        if supplied.train_data is not None:
            found[name] = Code(_fingerprint(_transform(data)), _code_of(_transform(data)).source)
    if (own := supplied.model) is not None or ":" in of_run.model:
        # The model's code does not depend on the rest of the card.
        card = Card(of_run.model, of_run.classes, 0, 0, 0, 0, [], [], model_options=of_run.model_options)
        model = own if isinstance(own, nn.Module) else building.construct(card, config.seed, own)
        maker = building.factory(card.model, 0, 0) if own is None else own
        found["model"] = Code(_fingerprint(model), _code_of([maker, model]).source)
    return found


def record(found: dict[str, Code], folder: Path) -> dict[str, str]:
    """Keeps each version of each part's source, and returns the fingerprints."""
    for name, code in found.items():
        path = folder / f"{name.replace(' ', '-')}-{code.fingerprint}.py"
        try:
            if code.source and not path.exists():
                folder.mkdir(exist_ok=True)
                write_text(path, code.source, durable=False)
        except OSError as error:
            raise unwritable_run_dir(folder, error) from None
    return {name: code.fingerprint for name, code in found.items()}


def doubts(then: dict[str, str], now: dict[str, str]) -> list[str]:
    if not (changed := [name for name in now if then.get(name, now[name]) != now[name]]):
        return []
    return [
        f"WARNING: The Python code of the {' and the '.join(changed)} has changed since this run began, so its "
        "result is not that of today's code alone. To try the new code, use a new --run-dir."
    ]


def _code_of(thing: Any) -> Code:
    sources, values = [], []
    for each in _reachable(thing, {}):
        if isinstance(each, Plain):
            values.append(repr(each))
        elif not (inspect.isclass(each) or inspect.isroutine(each)):
            continue
        elif each is thing or _is_users(each):
            with suppress(OSError, TypeError):  # typed at a prompt
                sources.append(inspect.getsource(each))
        else:
            values.append(getattr(each, "__name__", ""))
    source = "\n\n".join(dict.fromkeys(sources))
    return Code(_hash(source + repr(values)), source)


def _reachable(thing: Any, seen: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    if isinstance(thing, Plain):
        yield thing
    elif id(thing) not in seen and depth < MAX_DEPTH:
        seen[id(thing)] = thing
        yield thing
        for each in _referred_to(thing):
            yield from _reachable(each, seen, depth + 1)


def _referred_to(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing[:1000])
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.items()]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if inspect.isfunction(thing):
        return _used_by(inspect.unwrap(thing)) if _is_users(thing) else []
    if inspect.isclass(thing):
        methods = [getattr(each, "__func__", each) for each in vars(thing).values()]
        return [*thing.__bases__, *filter(inspect.isfunction, methods)] if _is_users(thing) else []
    if inspect.ismodule(thing) or not (callable(thing) or _is_users(type(thing))):
        return []
    public = [value for name, value in getattr(thing, "__dict__", {}).items() if name[0] != "_" and name != "training"]
    return [type(thing), *public, *(thing.children() if isinstance(thing, nn.Module) else ())]


def _used_by(function: Any) -> list[Any]:
    """Its defaults, its closure, and the helpers and constants that it names, also as module.name."""
    names, used = list(_names(function.__code__)), [*(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet filled
            used.append(cell.cell_contents)
    used += [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [each for each in used if inspect.ismodule(each) and _is_users(each)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    return [each for each in used if not isinstance(each, list)]  # those are filled as the program runs


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _is_users(code: Any) -> bool:
    try:
        file = inspect.getfile(inspect.unwrap(code) if inspect.isfunction(code) else code)
    except (OSError, TypeError):
        return False
    return is_users_file(file)


def _hash(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _transform(dataset: Any) -> Any:
    inner = getattr(dataset, "dataset", None)  # a Subset's
    return getattr(dataset, "transform", None) or getattr(inner, "transform", None)


def _fingerprint(thing: Any) -> str:
    """Of a model or a data set's transform. Older runs hold these, so the rule must stay."""
    return _hash(re.sub(r" at 0x[0-9a-f]+", "", repr(thing)) + "".join(dict.fromkeys(_sources(thing))))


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
