"""No file chooses code: a module is imported if the user names it, or has named it before for the same run.

That is recorded in the user's own cache, where whoever sends a run cannot write.
"""

import hashlib
import importlib.util
import os
import secrets
from contextlib import suppress
from pathlib import Path

from hvdtrain.components import frozen_modules
from hvdtrain.components.factories import search_current_folder
from hvdtrain.components.frozen_modules import Modules
from hvdtrain.config.schema import COMPONENTS, Config
from hvdtrain.errors import UserError
from hvdtrain.files import cache_dir, read_json, write_json
from hvdtrain.migrations.run_folder import stand_in_id
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.text import shell_word


def check_model_name(
    stored: str, named: str | None, origin: object, run: RunFolder | None, kind: str = "model"
) -> None:
    """`stored` is the model that `origin` names, and `named` is the user's choice."""
    if run and named == stored:
        allow(run, stored)
    if not named:
        check_factory(stored, kind, origin, run, f"--{kind} {shell_word(stored)}")


def check_factory(stored: str, kind: str, origin: object, run: RunFolder | None, flag_of_trust: str) -> None:
    """For a name that comes from the file `origin`, and not from the user."""
    module, is_factory, _ = stored.partition(":")
    if is_factory and not (run and _is_allowed(run, stored)):
        raise UserError(
            f"{origin} names the Python module {module} as its {kind}, and a file may not choose code to run. "
            f"{where_copies_are(run)}If you trust that module, pass {flag_of_trust}"
        )


def where_copies_are(run: RunFolder | None) -> str:
    """A sentence with a space after it, or nothing."""
    if not run or not (copies := run.frozen / frozen_modules.COPIES).is_dir():
        return ""
    return f"To use the run's copy of its modules, set PYTHONPATH={shell_word(copies)} for the command. "


def allow_copies(modules: Modules) -> None:
    """Lets a run import these very modules from its folder."""
    if modules.by_name:
        _write_record(_record_of(modules.digest()))


def may_import(modules: Modules) -> bool:
    return _is_own(_record_of(modules.digest()))


def record_start(run: RunFolder) -> None:
    """Gives a new run an id, by which it is known after it has moved."""
    write_json(run.origin, {"id": secrets.token_hex(16)})


def allow(run: RunFolder, *names: str | None) -> None:
    """Lets this run name these factories from now on, as long as their modules stay where they are."""
    for name in names:
        if name and ":" in name:
            with suppress(OSError):  # the user will be asked to name it again
                _write_record(_record(run, name))


def check_kept_components(asked: Config, kept: Config, run: RunFolder) -> None:
    """A resume keeps the run's own recipe where the shipped one has changed, and so may keep a factory's name."""
    for kind in COMPONENTS:
        if (stored := getattr(kept, kind)) != getattr(asked, kind):
            check_model_name(stored or "", None, run.path, run, kind)


def _is_allowed(run: RunFolder, name: str) -> bool:
    try:
        return _is_own(_record(run, name))
    except OSError:
        return False


def _write_record(record: Path) -> None:
    with suppress(OSError):
        record.parent.mkdir(exist_ok=True)
        record.touch()


def _is_own(record: Path) -> bool:
    return os.path.exists(record) and record.stat().st_uid == os.getuid()


def _record(run: RunFolder, name: str) -> Path:
    run_id = read_json(run.origin).get("id") or stand_in_id(run)
    return _record_of(run_id, name, _places(name.partition(":")[0].partition(".")[0]))


def _record_of(*facts: object) -> Path:
    key = hashlib.sha256(os.fsencode(repr((os.getuid(), *facts)))).hexdigest()
    return cache_dir() / "allowed-modules" / key


def _places(package: str) -> list[Path]:
    """The file or folders that importing it would read. Finding a top-level name runs none of its code."""
    search_current_folder()
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return sorted({Path(folder).resolve() for folder in spec.submodule_search_locations})
    return [Path(spec.origin).resolve()] if spec and spec.origin and spec.has_location else []
