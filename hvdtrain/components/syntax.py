"""The syntax trees of a user's functions and globals, without comments, docstrings and logging."""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
LOGGING_CALL = re.compile(r"p?print|warnings\.warn|(self\.)?_?log(ger|ging)?\.\w+", re.IGNORECASE)
MUTATING_METHODS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear")


class SourceFile:
    """It is empty where the source is not known, as for code that was typed at a prompt."""

    def __init__(self, function: FunctionType) -> None:
        path = function.__code__.co_filename
        linecache.checkcache(path)
        try:
            source = "".join(linecache.getlines(path, function.__globals__))
            tree = _WithoutLogging().visit(ast.parse(source))
        except SyntaxError:  # the file has been edited since it was imported
            tree = ast.parse("")
        self.functions_by_line: dict[int, list[ast.AST]] = defaultdict(list)  # lambdas may share one
        for node in ast.walk(tree):
            if isinstance(node, Function):
                first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
                self.functions_by_line[first_line].append(node)
        self.assignments_by_name: dict[str, list[ast.AST]] = defaultdict(list)
        for statement in _global_assignments(tree):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in _nodes(targets):
                if isinstance(node, ast.Name):
                    self.assignments_by_name[node.id].append(statement)


def names_read(trees: Iterable[ast.AST]) -> set[str]:
    """Of variables and of attributes."""
    return {_name_of(node) for node in _nodes(trees) if isinstance(getattr(node, "ctx", None), ast.Load)}


def names_changed(trees: Iterable[ast.AST]) -> Iterator[str]:
    """Of the attributes, globals and containers that the code assigns or adds to."""
    for node in _nodes(trees):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Attribute | ast.Subscript) and _changes_container(node):
            yield _name_of(node.value)


def keywords_passed(trees: Iterable[ast.AST], callees: Iterable[str]) -> set[str | None]:
    calls = [node for node in _nodes(trees) if isinstance(node, ast.Call) and _name_of(node.func) in callees]
    return {keyword.arg for call in calls for keyword in call.keywords}


def _changes_container(node: ast.Attribute | ast.Subscript) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in MUTATING_METHODS
    return isinstance(node.ctx, ast.Store)


def _nodes(trees: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _name_of(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _global_assignments(node: ast.AST) -> Iterator[Assignment]:
    if isinstance(node, Assignment):
        yield node
    elif not isinstance(node, Function | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _global_assignments(child)


class _WithoutLogging(ast.NodeTransformer):
    """Also drops docstrings, and conditions that guard nothing else."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        logs = isinstance(node.value, ast.Call) and LOGGING_CALL.fullmatch(ast.unparse(node.value.func))
        return None if logs or isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If) -> ast.AST | None:
        self.generic_visit(node)
        return node if node.body or node.orelse else None
