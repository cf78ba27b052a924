"""Reads NCCL's log, the only place where it names its errors and the transport that it chose."""

import functools
import os
import re
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

TCP = "TCP"
KEPT_BYTES = 2**20
KEPT_WARNINGS = 20
# After one of these, NCCL's kernel waits on the GPU for ever, and Horovod waits for the kernel.
BROKEN_LINK = re.compile(
    "Got completion from peer|Got CQE with error|completed with error|encountered a fatal error|"
    "closed by remote peer|exceeded error retry count|socket progress error|Call to (recv from|send to) "
)
SHOWN_AT_LEVEL = {"VERSION": "NCCL version", "WARN": "NCCL version|NCCL WARN", "INFO": "", "ABORT": ""}


@dataclass
class Transport:
    """What NCCL has said of one rank's connections."""

    network: str = ""  # Socket, IB, or a plugin's name; empty until NCCL has started
    provider: str = ""  # of libfabric, under a plugin
    link_layers: dict[int, str] = field(default_factory=dict)  # of each adapter that it may use
    local_paths: set[str] = field(default_factory=set)  # P2P or SHM
    adapters: set[int] = field(default_factory=set)  # those that carry a connection
    gpu_direct: bool = False

    @property
    def fabric(self) -> str:
        if self.network == "Socket" or self.provider in ("tcp", "sockets"):
            return TCP
        if self.network.startswith("IB") and self.link_layers:
            # Ports that NCCL has merged into one adapter have a new number.
            used = {self.link_layers[each] for each in self.adapters if each in self.link_layers}
            return " or ".join(sorted(used or set(self.link_layers.values()))).replace("IB", "InfiniBand")
        return {"efa": "EFA", "cxi": "Slingshot"}.get(self.provider, self.network)

    def note(self, line: str) -> None:
        if found := re.search(r"NCCL INFO Using network (.+)", line):
            self.network = found[1].strip()
        elif found := re.search(r"NET/OFI Selected [Pp]rovider is (\w+)", line):
            self.provider = found[1]
        elif "NET/IB : Using" in line:
            self.link_layers = {int(number): layer for number, layer in re.findall(r"\[(\d+)]\S+/(IB|RoCE)", line)}
        elif found := re.search(r" via (P2P|SHM)/", line):
            self.local_paths.add(found[1])
        elif found := re.search(r" via NET/[^/]+/(\d+)", line):
            self.adapters.add(int(found[1]))
            self.gpu_direct |= "/GDRDMA" in line


class NcclLog:
    """A file with no name, so that nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self.transport = Transport()
        self._warnings: deque[tuple[float, str]] = deque(maxlen=KEPT_WARNINGS)
        self._file = _nameless_file()
        self._read_to = 0
        self._freed_to = 0
        self._shown: str | None = None
        self._users_file = ""
        self._lock = threading.Lock()

    @contextmanager
    def capturing(self, settings: Mapping[str, str]) -> Iterator[None]:
        """What NCCL_DEBUG and NCCL_DEBUG_FILE ask for is passed on. At TRACE, NCCL is left to write it directly."""
        level = settings.get("NCCL_DEBUG", "").upper()
        self._shown = SHOWN_AT_LEVEL.get(level)
        self._users_file = _expand(settings.get("NCCL_DEBUG_FILE", ""))
        ours = {"NCCL_DEBUG_FILE": f"/proc/{os.readlink('/proc/self')}/fd/{self._file}"}
        if level not in ("INFO", "ABORT"):
            ours |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
        if level == "TRACE":
            ours = {}
        before = {name: os.environ[name] for name in ours if name in os.environ}
        os.environ.update(ours)
        try:
            yield
        finally:
            self.read()
            for name in ours:
                os.environ.pop(name, None)
            os.environ.update(before)

    def read(self) -> None:
        """Takes in the whole lines that are new."""
        with self._lock:
            size = os.fstat(self._file).st_size
            if size < self._read_to:  # NCCL has opened it anew
                self._read_to = 0
                self._freed_to = 0
            new = os.pread(self._file, size - self._read_to, self._read_to)
            new = new[: new.rfind(b"\n") + 1]
            self._read_to += len(new)
            if self._read_to == size and size > self._freed_to + KEPT_BYTES:
                # NCCL writes on from where it was, so the file keeps its length and becomes a hole.
                os.ftruncate(self._file, 0)
                os.ftruncate(self._file, size)
                self._freed_to = size
            lines = new.decode(errors="replace").replace("\0", "").splitlines()
            for line in lines:
                if warning := line.partition("NCCL WARN ")[2].strip():
                    self._warnings.append((time.monotonic(), warning))
                else:
                    self.transport.note(line)
            self._pass_on(lines)

    def warnings(self, since: float = 0) -> list[str]:
        """Each once, the oldest first. `since` is on the monotonic clock."""
        self.read()
        with self._lock:
            return list(dict.fromkeys(text for when, text in self._warnings if when >= since))

    def _pass_on(self, lines: list[str]) -> None:
        if self._shown is None:
            return
        text = "".join(f"{line}\n" for line in lines if re.search(self._shown, line))
        if not text:
            return
        with suppress(OSError), open(self._users_file, "a") as file:
            file.write(text)
            return
        with suppress(OSError, ValueError):  # as NCCL does, with no file or one that will not open
            print(text, end="", file=sys.stdout, flush=True)


@functools.cache
def of_this_process() -> NcclLog:
    """NCCL opens its log and connects once, however many runs the process trains."""
    return NcclLog()


def _nameless_file() -> int:
    with suppress(OSError, AttributeError):  # some builds of Python lack it
        return os.memfd_create("nccl-log")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _expand(pattern: str) -> str:
    meanings = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
    return re.sub("%[hp%]", lambda found: meanings[found[0]], pattern)
