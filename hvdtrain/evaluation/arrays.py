"""--arrays: each image's logits and embedding, as an .npz. They wait on disk, so any number of images fits."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from hvdtrain.config.tasks import REGRESSION
from hvdtrain.files import atomic_write, writing
from hvdtrain.tasks.outputs import Head, Outputs

FLAG = "--arrays"


class ArrayFile:
    """Only rank 0 adds to it. An image without an answer has NaN."""

    def __init__(self, path: Path, head: Head, split: str = "") -> None:
        """With a `split`, the images have labels."""
        self._path = path
        self._head = head
        self._split = split
        self._paths: list[str] = []
        self._files = ExitStack()
        self._spools: dict[str, tuple[IO[bytes], np.ndarray]] = {}  # each with an empty array of its type and shape

    def add(self, outputs: Outputs, paths: list[str]) -> None:
        has_answer = outputs.has_answer[:, None]
        arrays = {
            "predictions" if self._head.task == REGRESSION else "logits": np.where(has_answer, outputs.logits, np.nan),
            "embeddings": np.where(has_answer, outputs.embeddings, np.nan),
        }
        if self._split:
            truth = np.where(outputs.is_readable[:, None], outputs.targets, np.nan)
            arrays |= {"numbers": outputs.rows, "targets": truth if truth.shape[1] else outputs.labels}
        self._paths += paths
        with writing(self._path, FLAG):
            for name, array in arrays.items():
                if name not in self._spools:
                    self._spools[name] = self._new_spool(), array[:0]
                self._spools[name][0].write(array.tobytes())

    def finish(self) -> None:
        texts: dict[str, Any] = {"paths": np.array(self._paths), "classes": np.array(self._head.names)}
        texts |= {"split": np.array(self._split)} if self._split else {}
        with self._files, writing(self._path, FLAG), atomic_write(self._path) as file:
            np.savez(file, **texts, **{name: self._mapped(*spool) for name, spool in self._spools.items()})

    def _new_spool(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))

    def _mapped(self, spool: IO[bytes], empty: np.ndarray) -> Any:
        spool.flush()
        return np.memmap(spool, empty.dtype, "r", shape=(len(self._paths), *empty.shape[1:]))  # type: ignore[call-overload]
