"""metrics.jsonl and TensorBoard, kept so that a resumed run reads as one."""

import io
import json
import math
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from hvdtrain.files import before_writing
from hvdtrain.permissions import EVERYONE, Readers
from hvdtrain.runs.data_readers import data_readers
from hvdtrain.runtime.folder.run_folder import Attempt

GRID_COLUMNS = 8


class _Records(io.FileIO):
    """A file that grows by whole records, even as the disk fills."""

    def __init__(self, path: Path, readers: Readers = EVERYONE) -> None:
        before_writing(path)
        super().__init__(path, "a", opener=readers.open)
        self._path = path

    def write(self, record: Any) -> int:
        before_writing(self._path)
        start = self.tell()
        written = 0
        try:
            while written < len(record):
                written += super().write(record[written:])
        except OSError as error:
            self.cut(start)
            error.filename = str(self._path)
            raise
        return written

    def cut(self, length: int) -> None:
        if self.tell() > length:
            self.truncate(length)
            self.seek(length)


class MetricsLog:
    """Writes straight through, with no thread: what was logged is on disk when the job is killed."""

    def __init__(self, attempt: Attempt, step: int, kept_bytes: int) -> None:
        """Forgets what an earlier attempt logged after the checkpoint that this one starts from."""
        self._lines = _Records(attempt.run.metrics)
        self._lines.cut(kept_bytes)
        name = f"events.out.tfevents.{int(time.time())}.{attempt.number:04d}.{socket.gethostname()}"
        readers = data_readers(attempt.run)  # the events hold sample images
        for earlier in attempt.run.tensorboard.glob("events.out.tfevents.*"):
            readers.restrict(earlier)
        self._events = RecordWriter(_Records(attempt.run.tensorboard / name, readers))
        self._event(0, file_version="brain.Event:2")
        self._event(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    @property
    def bytes_written(self) -> int:
        return self._lines.tell()

    def log(self, step: int, values: dict[str, Any]) -> None:
        texts = {name: value for name, value in values.items() if isinstance(value, str)}
        values = {name: value for name, value in values.items() if name not in texts}
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._lines.write(json.dumps(line | texts).encode() + b"\n")
        for name, text in texts.items():
            self.text(step, _tag(name), text)
        self._summary(step, *(Summary.Value(tag=_tag(name), simple_value=value) for name, value in values.items()))

    def text(self, step: int, tag: str, text: str) -> None:
        as_code = "".join(f"    {line}\n" for line in text.splitlines())  # so that none of it is read as Markdown
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        tensor = TensorProto(dtype="DT_STRING", string_val=[as_code.encode()])
        self._summary(step, Summary.Value(tag=tag, metadata=metadata, tensor=tensor))

    def image_grid(self, step: int, tag: str, images: np.ndarray) -> None:
        columns = min(GRID_COLUMNS, len(images))
        starts = range(0, len(images) - columns + 1, columns)
        grid = np.vstack([np.hstack(list(images[at : at + columns])) for at in starts])
        encoded = io.BytesIO()
        Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(encoded, "PNG", compress_level=1)
        image = Summary.Image(height=grid.shape[0], width=grid.shape[1], encoded_image_string=encoded.getvalue())
        self._summary(step, Summary.Value(tag=tag, image=image))

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _summary(self, step: int, *values: Any) -> None:
        self._event(step, summary=Summary(value=values))

    def _event(self, step: int, **content: Any) -> None:
        self._events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _tag(name: str) -> str:
    """TensorBoard groups its charts by what comes before the slash."""
    group, _, rest = name.partition("_")
    return f"{group}/{rest}" if group in ("train", "val", "share") else f"run/{name}"
