"""Horovod's Gloo rendezvous, for launchers that bring neither MPI nor a rendezvous of their own."""

import http.client
import json
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.cluster.launcher import Launch, Meeting
from hvdtrain.errors import UserError
from hvdtrain.files import write_json

MAX_VALUE_BYTES = 2**22
POLL_SECONDS = 0.02
LONGEST_POLL_SECONDS = 0.2

Address = tuple[str, int]
Lookup = Callable[[], Address | None]  # where rank 0 last said that it listens


class _Store(socketserver.ThreadingTCPServer):
    """The key-value store that Gloo expects. Horovod's own listens on every interface."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], size: int) -> None:
        super().__init__(address, _Handler)
        self.values: dict[str, bytes] = {}
        self.hosts: list[str | None] = [None] * size


class _Handler(BaseHTTPRequestHandler):
    server: _Store
    timeout = 30

    def do_GET(self) -> None:
        if self.path == "/hosts" and all(self.server.hosts):
            self._reply(json.dumps(self.server.hosts).encode())
        else:
            self._reply(self.server.values.get(self.path))

    def do_PUT(self) -> None:
        value = self.rfile.read(min(abs(int(self.headers.get("Content-Length", 0))), MAX_VALUE_BYTES))
        if self.path.startswith("/hosts/"):
            self.server.hosts[int(self.path.removeprefix("/hosts/"))] = value.decode()
        self.server.values[self.path] = value
        self._reply(b"")

    def do_DELETE(self) -> None:
        self._reply(b"")

    def _reply(self, value: bytes | None) -> None:
        self.send_response(404 if value is None else 200)
        self.send_header("Content-Length", str(len(value or b"")))
        self.end_headers()
        self.wfile.write(value or b"")

    def log_message(self, *_: object) -> None:  # type: ignore[override]
        pass


@contextmanager
def gloo_rendezvous(launch: Launch, own_address: str, shared_folder: Path) -> Iterator[None]:
    """Sets the variables that hvd.init() reads. Rank 0 listens until the block ends; the watchdog ends any wait."""
    with ExitStack() as cleanup:
        address, port = _master() if launch.meeting is Meeting.MASTER else (own_address, 0)
        if launch.rank == 0:
            # Debian resolves a host's own name to loopback, which the other nodes cannot reach.
            if address == "127.0.1.1" and not launch.on_one_node:
                address = own_address
            try:
                store = cleanup.enter_context(_Store((address, port), launch.size))
            except OSError as error:
                raise UserError(
                    f"Rank 0 cannot listen on {address}:{port}: {error.strerror}. "
                    "MASTER_ADDR must be an address of rank 0's node, and MASTER_PORT a free port."
                ) from None
            threading.Thread(target=store.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
            cleanup.callback(store.shutdown)
            port = store.server_address[1]
        lookup = _publish(launch, (address, port), shared_folder, cleanup)
        address, port = _check_in(launch.rank, lookup)
        hosts = json.loads(_ask((address, port), "GET", "/hosts"))
        _reach_next_rank(launch, own_address, (address, port), cleanup)
        variables = {"GLOO_RENDEZVOUS_ADDR": address, "GLOO_RENDEZVOUS_PORT": port, **placement(hosts, launch.rank)}
        variables |= {"CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo"}
        os.environ.update({f"HOROVOD_{name}": str(value) for name, value in variables.items()})
        yield


def placement(hosts: list[str], rank: int) -> dict[str, object]:
    """Horovod's cross communicator joins the ranks that have the same local rank."""
    local_rank = hosts[:rank].count(hosts[rank])
    across = [host for host in dict.fromkeys(hosts) if hosts.count(host) > local_rank]
    return {
        "HOSTNAME": hosts[rank],
        "RANK": rank,
        "SIZE": len(hosts),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": hosts.count(hosts[rank]),
        "CROSS_RANK": across.index(hosts[rank]),
        "CROSS_SIZE": len(across),
    }


def _reach_next_rank(launch: Launch, own_address: str, store: Address, cleanup: ExitStack) -> None:
    """Gloo aborts the process if a peer refuses it. Failing here instead leaves the watchdog to say why."""
    listener = cleanup.enter_context(socket.create_server((own_address, 0)))
    _ask(store, "PUT", f"/listening/{launch.rank}", json.dumps(listener.getsockname()).encode())
    peer = tuple(json.loads(_ask(store, "GET", f"/listening/{(launch.rank + 1) % launch.size}")))
    for _ in _tries():
        with suppress(OSError), socket.create_connection(peer, timeout=5):
            break


def _master() -> Address:
    try:
        return socket.gethostbyname(os.environ["MASTER_ADDR"]), int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError, OSError) as error:
        fix = "set MASTER_ADDR to rank 0's node and MASTER_PORT to a free port"
        raise UserError(f"With RANK and WORLD_SIZE, {fix} ({error}).") from None


def _publish(launch: Launch, address: Address, shared_folder: Path, cleanup: ExitStack) -> Lookup:
    """Rank 0 says where it listens. Every rank gets the means to look that up."""
    if launch.meeting is Meeting.TORCHRUN:
        return _through_torchrun(launch, address, cleanup)
    if launch.meeting is Meeting.FILE:
        return _through_file(launch, address, shared_folder / "rendezvous.json", cleanup)
    return lambda: address


def _through_torchrun(launch: Launch, address: Address, cleanup: ExitStack) -> Lookup:
    from torch.distributed import TCPStore

    # Some of torchrun's back ends leave it to rank 0 to open the store.
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = TCPStore(*_master(), is_master=serves, timeout=timedelta(days=1), wait_for_workers=False)
    cleanup.callback(lambda: store)  # keeps it open while the others read
    key = f"hvdtrain/{launch.token}"
    if launch.rank == 0:
        store.set(key, json.dumps(address))
    return lambda: tuple(json.loads(store.get(key)))


def _through_file(launch: Launch, address: Address, path: Path, cleanup: ExitStack) -> Lookup:
    if launch.rank == 0:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"address": address[0], "port": address[1]})
        except OSError as error:
            fix = "Choose a --run-dir that every node shares."
            raise UserError(f"Cannot write {path}: {error.strerror}. {fix}") from None
        cleanup.callback(path.unlink, missing_ok=True)

    def lookup() -> Address | None:
        found = shared_files.read_json(path)
        return (found["address"], found["port"]) if found else None

    return lookup


def _check_in(rank: int, lookup: Lookup) -> Address:
    """An address that refuses may be that of an earlier attempt, so each try looks it up again."""
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    stores = filter(None, (lookup() for _ in _tries()))
    return next(store for store in stores if _request(store, "PUT", f"/hosts/{rank}", host.encode()) is not None)


def _ask(store: Address, method: str, path: str, body: bytes | None = None) -> bytes:
    answers = (_request(store, method, path, body) for _ in _tries())
    return next(answer for answer in answers if answer is not None)


def _request(store: Address, method: str, path: str, body: bytes | None) -> bytes | None:
    connection = http.client.HTTPConnection(*store, timeout=10)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request(method, path, body)
        if (response := connection.getresponse()).status == 200:
            return response.read()
    return None


def _tries() -> Iterator[None]:
    """Without end. The pauses grow, so that a short wait ends soon and a long one does not flood rank 0."""
    pause = POLL_SECONDS
    while True:
        yield
        time.sleep(pause)
        pause = min(1.2 * pause, LONGEST_POLL_SECONDS)
