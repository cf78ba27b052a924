"""Finds what a user's object holds, and what its code refers to."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from hvdtrain.components.factories import is_users_file

MAX_ITEMS = 1000  # of one container, which may list a million samples
MAX_OBJECTS = 100_000
Reference = tuple[str, Any]


def walk(root: Any, references: Callable[[Any], list[Reference]]) -> Iterator[Reference]:
    """Yields every reference that can be reached from `root`, in the same order in any process."""
    pending: deque[Reference] = deque([("", root)])
    seen: dict[int, Any] = {}
    while pending and len(seen) < MAX_OBJECTS:
        name, thing = pending.popleft()
        yield name, thing
        if id(thing) not in seen:
            seen[id(thing)] = thing
            pending.extend(references(thing))


def all_references(thing: Any) -> list[Reference]:
    """It enters a library's objects, but not its functions, classes or modules."""
    if isinstance(thing, list | tuple):
        return [(str(position), item) for position, item in enumerate(thing[:MAX_ITEMS])]
    if isinstance(thing, dict):
        return [(str(key), item) for key, item in islice(thing.items(), MAX_ITEMS)]
    if isinstance(thing, partial):
        return [("function", thing.func), ("arguments", thing.args), *thing.keywords.items()]
    if isinstance(thing, property):
        return [("function", thing.fget)]
    if isinstance(thing, FunctionType):
        if is_users(thing):
            return [*bound_values(thing), *globals_of(thing)]
        return [("wrapped", thing.__wrapped__)] if hasattr(thing, "__wrapped__") else []
    if inspect.isroutine(thing):
        names = ("__func__", "__self__", "__wrapped__")
        return [(name, getattr(thing, name)) for name in names if hasattr(thing, name)]
    if inspect.isclass(thing):
        return [("bases", thing.__bases__), *_class_members(thing)] if is_users(thing) else []
    if inspect.ismodule(thing):
        return []
    return [("type", type(thing)), *attributes(thing).items()]


def attributes(thing: Any) -> dict[str, Any]:
    slots = [name for base in type(thing).__mro__ if "__slots__" in vars(base) for name in _slot_names(base)]
    in_slots = {name: getattr(thing, name) for name in slots if hasattr(thing, name)}
    return in_slots | (vars(thing) if type(thing).__dictoffset__ else {})


def bound_values(function: FunctionType) -> list[Reference]:
    """Its defaults and its closure."""
    found: list[Reference] = [("defaults", function.__defaults__), *(function.__kwdefaults__ or {}).items()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet filled
            found.append((name, cell.cell_contents))
    return found


def globals_of(function: FunctionType) -> list[Reference]:
    """The globals that it names, including those that it reads as module.name from another of the user's modules."""
    names = [name for code in code_objects(function.__code__) for name in code.co_names]
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules = [value for _, value in found if inspect.ismodule(value) and is_users(value)]
    for module in modules:
        found += [(name, vars(module)[name]) for name in names if name in vars(module)]
    return found


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """With those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def is_users(definition: Any) -> bool:
    """Whether a function, a class or a module is the user's own, and not a library's."""
    if inspect.isclass(definition) and definition.__module__ == "__main__":  # a notebook's has no file
        return True
    try:
        return is_users_file(inspect.getfile(definition))
    except (OSError, TypeError):
        return False


def _slot_names(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)]


def _class_members(kind: type) -> list[Reference]:
    return [(name, value) for name, value in vars(kind).items() if not name.startswith("__") or callable(value)]
