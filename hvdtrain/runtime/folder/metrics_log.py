"""metrics.jsonl and TensorBoard, kept so that a resumed run reads as one."""

import io
import json
import math
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from hvdtrain.files import before_writing
from hvdtrain.permissions import EVERYONE, Readers
from hvdtrain.runtime.folder.metrics_lines import parse_line
from hvdtrain.runtime.folder.run_folder import Attempt
from hvdtrain.runtime.ranks.world import World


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
    """Every rank makes the same calls of `log`, so that any of them can say how many lines a resume is to keep.

    Rank 0 writes straight through, with no thread: what was logged is on disk when the job is killed.
    """

    def __init__(self, world: World, attempt: Attempt) -> None:
        self._world = world
        self._attempt = attempt
        self._count = 0  # of lines
        self._lines: _Records | None = None
        self._events: RecordWriter | None = None

    def state_dict(self) -> dict[str, int]:
        return {"lines": self._count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._count = state["lines"]

    def begin(self, step: int, readers: Callable[[], Readers]) -> None:
        """Forgets what was logged after the checkpoint. Only `readers` may see TensorBoard's files."""
        self._count = self._world.on_root(lambda: self._open(step, readers()), "metrics")

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._count += 1
        if not self._lines:
            return
        texts = {name: value for name, value in values.items() if isinstance(value, str)}
        numbers = {name: value for name, value in values.items() if name not in texts}
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        self._lines.write(json.dumps({"step": step} | finite | texts).encode() + b"\n")
        for name, text in texts.items():
            self.text(step, _tag(name), text)
        self._summary(step, *(Summary.Value(tag=_tag(name), simple_value=value) for name, value in numbers.items()))

    def text(self, step: int, tag: str, text: str) -> None:
        as_code = "".join(f"    {line}\n" for line in text.splitlines())  # so that none of it is read as Markdown
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        tensor = TensorProto(dtype="DT_STRING", string_val=[as_code.encode()])
        self._summary(step, Summary.Value(tag=tag, metadata=metadata, tensor=tensor))

    def picture(self, step: int, tag: str, png: bytes, height: int, width: int) -> None:
        picture = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._summary(step, Summary.Value(tag=tag, image=picture))

    def close(self) -> None:
        for file in (self._lines, self._events):
            if file:
                file.close()

    def _open(self, step: int, readers: Readers) -> int:
        """Returns how many lines are kept. There may be fewer than were counted, if rank 0 died before a write."""
        run = self._attempt.run
        self._lines = _Records(run.metrics)
        *whole, _unfinished = run.metrics.read_bytes().split(b"\n")
        kept = whole[: self._count]
        while kept and (parse_line(kept[-1]) or {}).get("step", 0) > step:
            kept.pop()
        self._lines.cut(sum(len(line) + 1 for line in kept))
        for earlier in run.tensorboard.glob("events.out.tfevents.*"):
            readers.restrict(earlier)
        name = f"events.out.tfevents.{int(time.time())}.{self._attempt.number:04d}.{socket.gethostname()}"
        self._events = RecordWriter(_Records(run.tensorboard / name, readers))
        self._event(0, file_version="brain.Event:2")
        self._event(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))
        return len(kept)

    def _summary(self, step: int, *values: Any) -> None:
        self._event(step, summary=Summary(value=values))

    def _event(self, step: int, **content: Any) -> None:
        if self._events:
            self._events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _tag(name: str) -> str:
    """TensorBoard groups its charts by what comes before the slash."""
    group, _, rest = name.partition("_")
    return f"{group}/{rest}" if group in ("train", "val", "share") else f"run/{name}"
