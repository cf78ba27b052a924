"""Each rank holds an idle connection to the next, so that the kernel tells it at once when that one is gone."""

import errno
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

CONNECT_SECONDS = 5
# A node that has lost power sends nothing. It counts as down after a minute of unanswered probes.
KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 10}


class Loss(Enum):
    CLOSED = auto()  # the rank has died, or has raised the alarm
    SILENT = auto()  # its node does not answer


class Ring:
    """The connection carries nothing. A frozen or suspended rank keeps it open."""

    def __init__(self) -> None:
        self.next_rank = 0
        self._watched_end: socket.socket | None = None
        self._link: socket.socket | None = None
        self._loss: Loss | None = None
        self._watching = True

    def join(self, ip: str, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        self._watched_end = listener = socket.create_server((ip, 0))
        addresses = gather(listener.getsockname())
        self.next_rank = (rank + 1) % len(addresses)
        with suppress(OSError):  # behind a firewall, a death is found as a stall
            self._link = _connect(addresses[self.next_rank])
        is_watched = gather(self._link is not None)[rank - 1]
        listener.settimeout(CONNECT_SECONDS)
        with suppress(OSError):  # a connection that has not been accepted lives as long as the listener
            self._watched_end = listener.accept()[0] if is_watched else None
            listener.close()

    def wait_for_loss(self, seconds: float) -> Loss | None:
        if (link := self._link) is None or not self._watching:
            time.sleep(seconds)
            return None
        poller = select.poll()
        poller.register(link, select.POLLIN)
        with suppress(OSError):  # another thread has closed the ring
            if poller.poll(seconds * 1000) and not self._loss:
                was_reset = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (0, errno.ECONNRESET)
                self._loss = Loss.CLOSED if was_reset else Loss.SILENT
        return self._loss if self._watching else None

    def stop_watching(self) -> None:
        self._watching = False

    def close(self) -> None:
        """Wakes the rank before this one, which closes in its turn: so an alarm goes round."""
        self.stop_watching()
        link, self._link = self._link, None
        for end in filter(None, (self._watched_end, link)):
            end.close()


def _connect(address: tuple[str, int]) -> socket.socket:
    link = socket.create_connection(address, CONNECT_SECONDS)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in KEEPALIVE.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
