"""Whole copies of the user's modules, and importing those in place of files that may have been edited since."""

import ast
import hashlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from hvdtrain.components.factories import is_users_file, search_current_folder
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write, read_json, write_json
from hvdtrain.permissions import EVERYONE

COPIES = "modules"  # a folder that can also be put on PYTHONPATH
INDEX = "modules.json"
PACKAGE_FILE = "__init__.py"
FOLDER_VARIABLE = "HVDTRAIN_FROZEN_MODULES"  # for loader processes
MAX_MODULES = 1000  # more than this is a library that is installed from its source


class Module(NamedTuple):
    origin: Path  # for a package without __init__.py, where that file would be
    source: bytes

    @property
    def folders(self) -> list[str] | None:
        """Where its submodules lie, if it is a package."""
        return [str(self.origin.parent)] if self.origin.name == PACKAGE_FILE else None


@dataclass(frozen=True)
class Modules(MetaPathFinder, Loader):
    by_name: dict[str, Module] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Modules":
        found = {}
        for name, origin in read_json(folder / INDEX).items():
            try:
                found[name] = Module(Path(origin), _copy_of(folder, name, Path(origin)).read_bytes())
            except OSError as error:
                fix = "Restore it, or pass --config with the run's config.yaml to use your own modules."
                raise UserError(f"Cannot read {error.filename}: {error.strerror}. {fix}") from None
        return cls(found)

    def save(self, folder: Path) -> None:
        """A copy is no more readable than its original."""
        for name, module in self.by_name.items():
            copy = _copy_of(folder, name, module.origin)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(copy, durable=False, readers=EVERYONE.who_may_read([module.origin])) as file:
                file.write(module.source)
        write_json(folder / INDEX, {name: str(module.origin) for name, module in self.by_name.items()})

    def with_those_of(self, factories: Iterable[str | None]) -> "Modules":
        """Adds the user's modules that hold these factories, and all that they import. It runs none of them."""
        search_current_folder()
        found = dict(self.by_name)
        pending = [name.partition(":")[0] for name in factories if name and ":" in name]
        for name, known in found.items():  # sys.path may have grown since they were found
            pending += _imported_by(name, known)
        while pending and len(found) < MAX_MODULES:
            for name in _with_packages(pending.pop()):
                if name in found:
                    continue
                if not (module := _read(name, found)):
                    break
                found[name] = module
                pending += _imported_by(name, module)
        return Modules(found)

    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.by_name.items())).encode()).hexdigest()

    def edited(self) -> list[Path]:
        """The originals that differ from their copies by now."""
        return [module.origin for module in self.by_name.values() if _source_at(module.origin) != module.source]

    def use(self, folder: Path) -> None:
        """From now on, these are what an import gives, also in loader processes. They are saved in `folder`."""
        sys.meta_path.insert(0, self)
        os.environ[FOLDER_VARIABLE] = str(folder)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """A module keeps its __file__, so that it still finds the data files beside it."""
        if not (module := self.by_name.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, module.origin, loader=self, submodule_search_locations=module.folders
        )

    def exec_module(self, module: ModuleType) -> None:
        origin, source = self.by_name[module.__name__]
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[str(origin)] = (len(source), None, lines, str(origin))  # for tracebacks, and for inspect
        exec(compile(source, origin, "exec", dont_inherit=True), vars(module))


def use_those_of_parent() -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        Modules.load(Path(folder)).use(Path(folder))


def _copy_of(folder: Path, name: str, origin: Path) -> Path:
    place = folder.joinpath(COPIES, *name.replace("/", ".").split("."))
    return place / PACKAGE_FILE if origin.name == PACKAGE_FILE else place.with_name(f"{place.name}.py")


def _with_packages(name: str) -> list[str]:
    """a, a.b and a.b.c for the last of those."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _read(name: str, known: dict[str, Module]) -> Module | None:
    """None unless it is a Python file of the user's, or a folder of such."""
    package, _, last = name.rpartition(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(last, known[package].folders or []) if package else importlib.util.find_spec(name)
    if spec and spec.has_location:
        origin = Path(str(spec.origin)).absolute()
    elif spec and spec.submodule_search_locations:
        origin = Path(next(iter(spec.submodule_search_locations)), PACKAGE_FILE).absolute()
    else:
        return None
    if origin.suffix != ".py" or not is_users_file(str(origin)):
        return None
    return Module(origin, _source_at(origin))


def _source_at(origin: Path) -> bytes:
    try:
        return origin.read_bytes()
    except OSError:
        return b""


def _imported_by(name: str, module: Module) -> Iterator[str]:
    """Also inside its functions. Some of the names may be no modules, but things in them."""
    package = name if module.folders else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):  # its import will say so
        for node in ast.walk(ast.parse(module.source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)
