"""The files that a command is asked to write. None of them may replace a file that the command reads."""

import inspect
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.errors import UserError
from hvdtrain.files import writing
from hvdtrain.runtime.folder.run_folder import RunFolder

if TYPE_CHECKING:
    from hvdtrain.data.index import Index

NEVER_IMAGES = (".csv", ".json", ".html")


class OutputFiles:
    def __init__(self, by_flag: Mapping[str, Path | None]) -> None:
        self._by_flag = {flag: path for flag, path in by_flag.items() if path}

    def check_writable(self) -> None:
        """Before the work, so that none is wasted, and so that no device is replaced."""
        for flag, path in self._by_flag.items():
            with writing(path, flag):
                if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
                    raise UserError(f"{flag} {path} is not a plain file. Name a file to write.")
                tempfile.TemporaryFile(dir=path.parent).close()
        if len(set(map(os.path.realpath, self._by_flag.values()))) < len(self._by_flag):
            raise UserError(f"{' and '.join(self._by_flag)} each need a file of their own.")

    def protect(self, inputs: Iterable[str | Path | None]) -> None:
        """Refuses an output that is one of those files, under any name."""
        if not (existing := self._existing()):
            return
        for read in filter(None, inputs):
            for flag, path in existing.items():
                with suppress(OSError, ValueError):  # an input that is not there
                    if path.samefile(read):
                        raise UserError(f"{flag} {path} is also read by this command. Choose another name.")

    def protect_weights(self, name: str, classes: Path | None) -> None:
        """With all that describes them, and the run that they belong to."""
        from hvdtrain.models.pretrained import files_of

        files = files_of(name)
        self.protect([*files, classes])
        if run := files and RunFolder.holding(files[0]):
            self.protect_run(run)

    def protect_run(self, run: RunFolder) -> None:
        self.protect(_files_of_run(run))

    def protect_code(self) -> None:
        """Call it once the model is built, since that imports the user's modules."""
        modules = list(sys.modules.values())
        files = (inspect.getattr_static(module, "__file__", None) for module in modules)  # getattr wakes lazy modules
        self.protect(file for file in files if isinstance(file, str))

    def protect_data(self, index: "Index") -> None:
        """Its tables, its archives and its images, whether the user named them or they were found."""
        self.protect([*index.facts.get("stamps", ()), *index.facts["containers"]])
        # A data set has too many images to look at each, so they are chosen by name.
        names = {path.name for path in self._existing().values() if path.suffix not in NEVER_IMAGES}
        if names:
            images = map(index.name, range(len(index.labels)))
            self.protect(image for image in images if os.path.basename(image) in names)

    def _existing(self) -> dict[str, Path]:
        return {flag: path for flag, path in self._by_flag.items() if os.path.exists(path)}


NO_FILES = OutputFiles({})


def _files_of_run(run: RunFolder) -> Iterator[Path]:
    """Any other file in its folder is the user's, such as the output of an earlier command."""
    from hvdtrain.runs.foreign_files import own_files

    yield run.path / "config.yaml"
    yield from own_files(run)
    for folder in (run.checkpoints, run.code, run.evaluations, run.frozen, run.submitted, run.logs, run.tensorboard):
        yield from folder.rglob("*")
