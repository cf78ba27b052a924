"""No file chooses code: a module is imported if the user names it, or if the user's own run was trained with it."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

from hvdtrain.config.parts import search_current_folder
from hvdtrain.config.schema import PARTS, Config
from hvdtrain.errors import UserError
from hvdtrain.files import read_json, write_json
from hvdtrain.runs.folder import RunFolder


def check_model_name(
    stored: str, named: str | None, origin: object, run: RunFolder | None, kind: str = "model"
) -> None:
    """`stored` is the model that `origin` names, and `named` is the user's choice."""
    module, is_factory, _ = stored.partition(":")
    if is_factory and not named and not (run and _is_own(run, module.partition(".")[0])):
        raise UserError(
            f"{origin} names the Python module {module} as its {kind}, and a file may not choose code to run. "
            f"If you trust that module, pass --{kind} {shlex.quote(stored)}"
        )


def record_start(run: RunFolder) -> None:
    """The current folder's modules are the user's own only for a run that began there."""
    write_json(run.origin, {"working_dir": str(Path.cwd())})


def check_kept_parts(asked: Config, kept: Config, run: RunFolder) -> None:
    """A resume keeps the run's own recipe where the shipped one has changed, and so may keep a factory's name."""
    for kind in PARTS:
        if (stored := getattr(kept, kind)) != getattr(asked, kind):
            check_model_name(stored or "", None, run.path, run, kind)


def _is_own(run: RunFolder, package: str) -> bool:
    """Of a run that has been moved or copied, only the user's own folders may supply the code."""
    places, folder = _places(package), run.path.resolve()
    came_with_run = any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in places)
    if run.path.stat().st_uid != os.getuid() or came_with_run:
        return False
    if read_json(run.summary).get("run_dir") in (str(run.path), str(folder)):
        return True
    here, homes = Path.cwd(), {place.parent for place in places}
    named = {Path(each).resolve() for each in os.environ.get("PYTHONPATH", "").split(":") if each}
    if not homes or not homes <= {*named, here, Path(sys.path[0]).resolve()}:
        return False
    if here not in homes - named:
        return True
    if run.origin.exists():
        return read_json(run.origin).get("working_dir") == str(here)
    # A project that was moved with its older runs must go on working, and nothing tells it from someone else's.
    print(f"WARNING: importing {places[0]}, which {run.path} names. It may have come with that run.", file=sys.stderr)
    return True


def _places(package: str) -> list[Path]:
    """The file or folders that importing it would read. Finding a top-level name runs none of its code."""
    search_current_folder()
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return [Path(folder).resolve() for folder in spec.submodule_search_locations]
    return [Path(spec.origin).resolve()] if spec and spec.origin and spec.has_location else []
