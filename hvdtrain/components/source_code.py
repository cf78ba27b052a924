"""The source of a user's component, and a fingerprint of its code and of the settings that this code reads."""

import argparse
import ast
import hashlib
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from hvdtrain.components import references, syntax
from hvdtrain.components.references import MAX_ITEMS, Reference, is_users, walk

Plain = int | float | str | Enum | None
Array = np.ndarray | torch.Tensor
Data = Plain | Array | list | tuple | dict
READ_BY_THE_RUN = {"after_step", "after_validation", "state_dict", "load_state_dict", "start_from_data", "step"}


@dataclass(eq=False)
class Global:
    """It counts by the statements that assign it, since its value may be the time."""

    function: FunctionType  # one in the same file
    assignments: list[ast.AST]
    value: Any


class SourceCode:
    def __init__(self, component: Any) -> None:
        self._files: dict[str, syntax.SourceFile] = {}
        self._globals: dict[tuple[str, str], Global] = {}
        self._read = set(READ_BY_THE_RUN)  # the names that the code reads: nothing else can change what it computes
        self._changed: set[str] = set()  # those that it changes, which hold state and not settings
        known = None
        while known != (len(self._read), len(self._changed)):  # each method that is read may read further names
            known = len(self._read), len(self._changed)
            self._found = list(walk(component, self._references))
            for thing in {id(thing): thing for _, thing in self._found}.values():
                self._read |= syntax.names_read(self._trees(thing))
                if isinstance(thing, FunctionType) and thing.__name__ != "__init__":
                    self._changed.update(syntax.names_changed(self._trees(thing)))

    def texts(self) -> list[str]:
        """Of each function and class, without the values around them, which may be secrets."""
        texts = []
        for definition in dict.fromkeys(thing for _, thing in self._found if _is_users_definition(thing)):
            with suppress(OSError, TypeError):  # typed at a prompt
                texts.append(inspect.getsource(getattr(definition, "__code__", definition)))
        return list(dict.fromkeys(texts))

    def fingerprint(self, with_values: bool = True) -> str:
        counted = [(name, thing) for name, thing in self._found if with_values or _is_users_definition(thing)]
        lines = sorted(f"{name} {self._describe(thing)}" for name, thing in counted)
        return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]

    def departs_from(self, files: Iterable[Path]) -> bool:
        """Whether a definition differs from its namesake in these files."""
        saved = _without_formatting("".join(file.read_text("utf-8") for file in files if file.exists()))
        for text in self.texts():
            heading = re.search(r"(class|def) \w+[(:]", text)
            if heading and _without_formatting(heading[0]) in saved and _without_formatting(text) not in saved:
                return True
        return False

    def keywords_passed_to(self, callees: Iterable[str]) -> set[str | None]:
        return syntax.keywords_passed([tree for _, thing in self._found for tree in self._trees(thing)], set(callees))

    def _references(self, thing: Any) -> list[Reference]:
        if isinstance(thing, Plain | Array):
            return []
        if isinstance(thing, Global):
            named = [
                (name, thing.function.__globals__.get(name)) for name in sorted(syntax.names_read(thing.assignments))
            ]
            inside = [
                (name, item) for name, item in references.all_references(thing.value) if _is_component(name, item)
            ]
            return [*self._as_globals(thing.function, named), *inside]
        if isinstance(thing, FunctionType) and is_users(thing):
            return self._used_by(thing)
        if isinstance(thing, list | tuple):  # texts often come out of a set, in any order
            return [("" if isinstance(item, str) else place, item) for place, item in references.all_references(thing)]
        if isinstance(thing, type):
            return self._members_of(thing)
        if isinstance(thing, dict | partial | property) or inspect.isroutine(thing):
            return references.all_references(thing)
        return self._settings_of(thing)

    def _used_by(self, function: FunctionType) -> list[Reference]:
        if not self._trees(function):  # generated, as a dataclass's methods are
            return []
        read = syntax.names_read(self._trees(function)) | {"defaults"}
        bound = [(name, value) for name, value in references.bound_values(function) if name in read]
        named = [(name, value) for name, value in references.globals_of(function) if name in read]
        return [*self._without_state(bound), *self._as_globals(function, named)]

    def _as_globals(self, function: FunctionType, named: list[Reference]) -> list[Reference]:
        found: list[Reference] = []
        for name, value in self._without_state(named):
            if isinstance(value, Data) and (assignments := self._file_of(function).assignments_by_name.get(name)):
                key = function.__code__.co_filename, name
                value = self._globals.setdefault(key, Global(function, assignments, value))
            found.append((name, value))
        return found

    def _members_of(self, kind: type) -> list[Reference]:
        """Without a library's functions: torch wraps an optimizer's step, in its class, when the first one is made."""
        members = []
        for name, member in references.all_references(kind):
            if isinstance(member, FunctionType):
                member = inspect.unwrap(member, stop=is_users)
            if self._is_used(kind, name) and (not isinstance(member, FunctionType) or is_users(member)):
                members.append((name, member))
        return members

    def _is_used(self, kind: type, member: str) -> bool:
        """A library calls the methods that override its own."""
        overrides = any(hasattr(base, member) for base in kind.__mro__ if not is_users(base))
        return overrides or member in self._read or member == "bases" or member.startswith("__")

    def _settings_of(self, thing: Any) -> list[Reference]:
        """Of a library's object, the arguments that are not defaults count. A new version may add other attributes."""
        kind = type(thing)
        holds_users_values = is_users(kind) or isinstance(thing, argparse.Namespace | SimpleNamespace)
        if inspect.ismodule(thing) or not (callable(thing) or holds_users_values):
            return []
        values = dict(references.attributes(thing))
        children: list[Reference] = []
        if isinstance(thing, torch.nn.Module):
            values.pop("training", None)
            values.update(thing.named_buffers(recurse=False))
            children = list(thing.named_children())
        of_library: Any = next(base for base in kind.__mro__ if not is_users(base))
        arguments = inspect.signature(of_library.__init__).parameters
        read = self._read if holds_users_values else {"__wrapped__"}
        settings = [
            (name, value) for name, value in values.items() if name in read or _is_chosen(arguments.get(name), value)
        ]
        return [("type", kind), *self._without_state(settings), *children]

    def _without_state(self, found: list[Reference]) -> list[Reference]:
        return [(name, value) for name, value in found if name not in self._changed or not isinstance(value, Data)]

    def _describe(self, thing: Any) -> str:
        if trees := self._trees(thing):
            return "\n".join(map(ast.unparse, trees))
        if isinstance(thing, Array):
            return _describe_array(thing)
        if isinstance(thing, Plain):
            return "" if "/" in str(thing) else str(thing)  # a path may be another on each node
        if isinstance(thing, torch.jit.ScriptFunction):
            return str(thing.code)
        return getattr(thing, "__name__", "") if inspect.isclass(thing) or inspect.isroutine(thing) else ""

    def _trees(self, thing: Any) -> list[ast.AST]:
        if isinstance(thing, FunctionType) and is_users(thing):
            return self._file_of(thing).functions_by_line[thing.__code__.co_firstlineno]
        return thing.assignments if isinstance(thing, Global) else []

    def _file_of(self, function: FunctionType) -> syntax.SourceFile:
        path = function.__code__.co_filename
        if path not in self._files:
            self._files[path] = syntax.SourceFile(function)
        return self._files[path]


def _describe_array(array: Array) -> str:
    """A short vector is a setting, such as class weights. A matrix is more often drawn at random."""
    if array.ndim > 1 or array.nbytes > 8 * MAX_ITEMS:
        return ""
    return " ".join(f"{value:.4}" if isinstance(value, float) else str(value) for value in array.reshape(-1).tolist())


def _is_component(name: str, item: Any) -> bool:
    return callable(item) and name != "type"


def _is_chosen(argument: inspect.Parameter | None, value: Any) -> bool:
    return argument is not None and not (isinstance(value, Plain | tuple) and repr(value) == repr(argument.default))


def _is_users_definition(thing: Any) -> bool:
    return isinstance(thing, FunctionType | type) and is_users(thing)


def _without_formatting(source: str) -> str:
    return re.sub(r"#.*|\s", "", source)
