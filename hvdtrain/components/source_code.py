"""The source of a user's component, and a fingerprint of it that ignores comments, layout and logging."""

import ast
import dis
import hashlib
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from hvdtrain.components import references
from hvdtrain.components.references import Reference, is_users, walk

Plain = int | float | str | Enum | None
Data = Plain | list | tuple | dict | np.ndarray | torch.Tensor
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
LOGGING_CALL = re.compile(r"p?print|warnings\.warn|(self\.)?_?log(ger|ging)?\.\w+", re.IGNORECASE)
ASSIGNING = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


class SourceCode:
    def __init__(self, component: Any) -> None:
        self._component = component
        self._variables: set[str] = set()  # the names that its code assigns to: they hold state, and not settings
        found = [thing for _, thing in walk(component, self._references)]
        self._definitions = [inspect.unwrap(thing) for thing in found if _is_users_definition(thing)]
        for definition in self._definitions:
            self._variables.update(_assigned_names(definition))

    def texts(self) -> list[str]:
        """Of each function and class, without the values around them, which may be secrets."""
        texts = []
        for definition in self._definitions:
            with suppress(OSError, TypeError):  # typed at a prompt
                texts.append(inspect.getsource(definition))
        return list(dict.fromkeys(texts))

    def fingerprint(self, with_values: bool = True) -> str:
        lines = [
            f"{name} {_describe(thing)}"
            for name, thing in walk(self._component, self._references)
            if with_values or _is_users_definition(thing)
        ]
        return hashlib.sha256("\n".join(sorted(lines)).encode(errors="replace")).hexdigest()[:16]

    def departs_from(self, files: Iterable[Path]) -> bool:
        """Whether a definition differs from its namesake in these files. That is all that older runs can tell."""
        saved = _without_layout("".join(file.read_text("utf-8") for file in files if file.exists()))
        for text in self.texts():
            heading = re.search(r"(class|def) \w+[(:]", text)
            if heading and _without_layout(heading[0]) in saved and _without_layout(text) not in saved:
                return True
        return False

    def _references(self, thing: Any) -> list[Reference]:
        if isinstance(thing, FunctionType):
            found = _used_by(inspect.unwrap(thing))
        elif isinstance(thing, list | tuple | dict | partial | property | type) or inspect.isroutine(thing):
            found = references.all_references(thing)
        else:
            found = _settings_of(thing)
        return [(name, value) for name, value in found if name not in self._variables or callable(value)]


def _used_by(function: FunctionType) -> list[Reference]:
    """A global counts by the statement that assigns it, since its value may be the time, or a list that grows."""
    if not is_users(function):
        return []
    found = [(name, _without_contents(value)) for name, value in references.bound_values(function)]
    nodes = [node for tree in _syntax_trees(function) for node in ast.walk(tree)]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    for name, value in references.globals_of(function):
        if name not in used:
            continue
        assignments = _assignments(function, name) if isinstance(value, Data) else []
        found.append((name, (assignments, _callables_in(value)) if assignments else value))
    return found


def _without_contents(value: Any) -> Any:
    return _callables_in(value) if isinstance(value, list | dict) else value


def _callables_in(value: Any) -> list[Any]:
    return [item for name, item in references.all_references(value) if callable(item) and name != "type"]


def _settings_of(thing: Any) -> list[Reference]:
    """Of a library's object, only the arguments that are not defaults count, since a new version may add others."""
    kind = type(thing)
    if inspect.ismodule(thing) or not (callable(thing) or is_users(kind)):
        return []
    public = {name: value for name, value in references.attributes(thing).items() if not name.startswith("_")}
    public.pop("training", None)
    if not is_users(kind):
        arguments = inspect.signature(kind.__init__).parameters
        public = {name: value for name, value in public.items() if _is_chosen(arguments.get(name), value)}
    children = thing.named_children() if isinstance(thing, torch.nn.Module) else ()
    return [("type", kind), *public.items(), *children]


def _is_chosen(argument: inspect.Parameter | None, value: Any) -> bool:
    return argument is not None and not (isinstance(value, Plain | tuple) and repr(value) == repr(argument.default))


def _describe(thing: Any) -> str:
    if isinstance(thing, ast.AST):
        return ast.unparse(thing)
    if isinstance(thing, FunctionType) and _is_users_definition(thing):
        return "\n".join(map(ast.unparse, _syntax_trees(inspect.unwrap(thing))))
    if isinstance(thing, str) and "/" in thing:  # a path may be another on each node
        return ""
    if isinstance(thing, Plain):
        return str(thing)
    return getattr(thing, "__name__", "") if inspect.isclass(thing) or inspect.isroutine(thing) else ""


def _is_users_definition(thing: Any) -> bool:
    return isinstance(thing, FunctionType | type) and is_users(inspect.unwrap(thing))


def _assigned_names(definition: Any) -> Iterator[str]:
    if not isinstance(definition, FunctionType) or definition.__name__ == "__init__":
        return
    for code in references.code_objects(definition.__code__):
        yield from (each.argval for each in dis.get_instructions(code) if each.opname in ASSIGNING)


def _syntax_trees(function: FunctionType) -> list[ast.AST]:
    """One, unless several lambdas share a line, or the source is not known."""
    return [
        node
        for node in _nodes_in_file_of(function)
        if isinstance(node, Function) and _first_line(node) == function.__code__.co_firstlineno
    ]


def _first_line(function: Function) -> int:
    return min(node.lineno for node in [function, *getattr(function, "decorator_list", [])])


def _assignments(function: FunctionType, name: str) -> list[ast.AST]:
    """The expressions that the function's file assigns to a global."""
    found: list[ast.AST] = []
    for statement in _nodes_in_file_of(function, inside_functions=False):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(getattr(node, "id", None) == name for target in targets for node in ast.walk(target)):
                found.append(statement)
    return found


def _nodes_in_file_of(function: FunctionType, inside_functions: bool = True) -> list[ast.AST]:
    file = function.__code__.co_filename
    linecache.checkcache(file)
    return _nodes("".join(linecache.getlines(file, function.__globals__)), inside_functions)


@cache
def _nodes(source: str, inside_functions: bool) -> list[ast.AST]:
    def children(node: ast.AST) -> list[Reference]:
        is_closed = isinstance(node, Function | ast.ClassDef) and not inside_functions
        return [] if is_closed else [("", child) for child in ast.iter_child_nodes(node)]

    try:
        tree = _WithoutLogging().visit(ast.parse(source))
    except SyntaxError:  # the file has been edited since it was imported
        return []
    return [node for _, node in walk(tree, children)]


class _WithoutLogging(ast.NodeTransformer):
    """Also drops docstrings, and conditions that guard nothing else."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        logs = isinstance(node.value, ast.Call) and LOGGING_CALL.fullmatch(ast.unparse(node.value.func))
        return None if logs or isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If) -> ast.AST | None:
        self.generic_visit(node)
        return node if node.body or node.orelse else None


def _without_layout(source: str) -> str:
    return re.sub(r"#.*|\s", "", source)
