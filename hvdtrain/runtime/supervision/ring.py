"""Each rank holds an idle connection to the next, so that the kernel tells it at once when that one is gone."""

import errno
import hmac
import secrets
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

CONNECT_SECONDS = 5
TOKEN_SECONDS = 1  # the token is sent before its listener begins to accept
# A node that has lost power sends nothing. It counts as down after a minute of unanswered probes.
KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 10}


class Disconnection(Enum):
    CLOSED = auto()  # the rank has died, or has raised the alarm
    SILENT = auto()  # its node does not answer


class Ring:
    """The connection carries nothing but a token at its start. A frozen or suspended rank keeps it open."""

    def __init__(self) -> None:
        self.next_rank = 0
        self._watched_end: socket.socket | None = None
        self._link: socket.socket | None = None
        self._disconnection: Disconnection | None = None
        self._watching = True

    def join(self, ip: str, rank: int, gather: Callable[[Any, str], list[Any]]) -> None:
        """`gather` takes a value that JSON can carry and a name, and returns the values of all ranks."""
        listener = socket.create_server((ip, 0))
        self._watched_end = listener
        token = secrets.token_hex()
        listeners = gather((listener.getsockname(), token), "ring.listeners")
        self.next_rank = (rank + 1) % len(listeners)
        with suppress(OSError):  # behind a firewall, a death is found as a stall
            self._link = _connect(*listeners[self.next_rank])
        is_watched = gather(self._link is not None, "ring.connected")[rank - 1]
        with suppress(OSError):  # a connection that has not been accepted lives as long as the listener
            self._watched_end = _accept(listener, token) if is_watched else None
            listener.close()

    def wait_for_disconnection(self, seconds: float) -> Disconnection | None:
        link = self._link
        if link is None or not self._watching:
            time.sleep(seconds)
            return None
        poller = select.poll()
        poller.register(link, select.POLLIN)
        with suppress(OSError):  # another thread has closed the ring
            if poller.poll(seconds * 1000) and not self._disconnection:
                was_reset = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (0, errno.ECONNRESET)
                self._disconnection = Disconnection.CLOSED if was_reset else Disconnection.SILENT
        return self._disconnection if self._watching else None

    def stop_watching(self) -> None:
        self._watching = False

    def close(self) -> None:
        """Wakes the rank before this one, which closes in its turn: so an alarm goes round."""
        self.stop_watching()
        link = self._link
        self._link = None
        for end in filter(None, (self._watched_end, link)):
            end.close()


def _accept(listener: socket.socket, token: str) -> socket.socket:
    """If a stranger's connection were taken for the neighbour's, the neighbour would report this rank as dead."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while (seconds_left := deadline - time.monotonic()) > 0:
        listener.settimeout(seconds_left)
        link = listener.accept()[0]
        link.settimeout(TOKEN_SECONDS)
        with suppress(OSError):
            if hmac.compare_digest(link.recv(len(token)), token.encode()):
                return link
        link.close()
    raise TimeoutError


def _connect(address: tuple[str, int], token: str) -> socket.socket:
    link = socket.create_connection(address, CONNECT_SECONDS)
    link.sendall(token.encode())
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in KEEPALIVE.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
