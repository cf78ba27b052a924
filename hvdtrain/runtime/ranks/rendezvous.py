"""Horovod's Gloo rendezvous, for launchers that bring neither MPI nor a rendezvous of their own."""

import hmac
import http.client
import json
import os
import socket
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from hvdtrain.errors import UserError
from hvdtrain.runtime.ranks.launcher import Launch, Meeting
from hvdtrain.runtime.ranks.secret import Secret, SecretFile

MAX_VALUE_BYTES = 2**22
POLL_SECONDS = 0.02
LONGEST_POLL_SECONDS = 0.2
GATHERED = "/hvdtrain-gathered/"

Address = tuple[str, int]


class _Store(socketserver.ThreadingTCPServer):
    """The key-value store that Gloo expects. It answers only requests that carry the token of its launch."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: Address, size: int, secret: Secret) -> None:
        super().__init__(address, _Handler)
        self.secret = secret
        self.values: dict[str, bytes] = {}
        self.gathered: defaultdict[str, list[str | None]] = defaultdict(lambda: [None] * size)  # a text for each rank


class _Handler(BaseHTTPRequestHandler):
    server: _Store
    timeout = 30

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        given = self.headers.get("Authorization", "")
        if hmac.compare_digest(given.encode(), _authorization(self.server.secret).encode()):
            return True
        self.send_error(403)
        return False

    def do_GET(self) -> None:
        if self.path.startswith(GATHERED) and all(texts := self.server.gathered[self.path]):
            self._reply(json.dumps(texts).encode())
        else:
            self._reply(self.server.values.get(self.path))

    def do_PUT(self) -> None:
        length = abs(int(self.headers.get("Content-Length", 0)))
        value = self.rfile.read(min(length, MAX_VALUE_BYTES))
        if self.path.startswith(GATHERED):
            name, _, rank = self.path.rpartition("/")
            self.server.gathered[name][int(rank)] = value.decode()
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


@dataclass(frozen=True)
class _Client:
    secret: Secret
    address: Address

    def ask(self, method: str, path: str, body: bytes | None = None) -> bytes:
        answers = (self.ask_once(method, path, body) for _ in _tries())
        return next(answer for answer in answers if answer is not None)

    def ask_once(self, method: str, path: str, body: bytes | None) -> bytes | None:
        connection = http.client.HTTPConnection(*self.address, timeout=10)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request(method, path, body, {"Authorization": _authorization(self.secret)})
            response = connection.getresponse()
            if response.status == 200:
                return response.read()
        return None


@dataclass(frozen=True)
class Met:
    """Ranks that have found each other at rank 0's store."""

    rank: int
    hosts: list[str]
    store: _Client

    def give(self, value: Any, name: str) -> None:
        self.store.ask("PUT", f"{GATHERED}{name}/{self.rank}", json.dumps(value).encode())

    def have_all_given(self, name: str) -> bool:
        return self.store.ask_once("GET", GATHERED + name, None) is not None

    def gather(self, value: Any, name: str) -> list[Any]:
        """Every rank's value, as JSON gives it back."""
        self.give(value, name)
        return list(map(json.loads, json.loads(self.store.ask("GET", GATHERED + name))))

    def horovod_variables(self, uses_gloo: bool = True) -> dict[str, str]:
        """Those that hvd.init() reads. Without `uses_gloo`, a Horovod that has MPI takes that."""
        host, port = self.store.address
        variables = placement(self.hosts, self.rank) | {"GLOO_RENDEZVOUS_ADDR": host, "GLOO_RENDEZVOUS_PORT": port}
        variables["RENDEZVOUS_TOKEN"] = _token(self.store.secret)
        if uses_gloo:
            variables |= {"CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo"}
        return {f"HOROVOD_{name}": str(value) for name, value in variables.items()}


@contextmanager
def meeting(launch: Launch, local_address: str, secret_file: SecretFile) -> Iterator[Met]:
    """Rank 0 listens until the block ends. No wait here has an end of its own."""
    with ExitStack() as cleanup:
        address = _address_of_store(launch, local_address)  # on every rank, so that each refuses a wrong one
        if launch.rank == 0:
            secret = Secret()
            secret_file.write(secret, _serve(address, launch.size, secret, cleanup))
        store = _check_in(launch.rank, secret_file)
        hosts = json.loads(store.ask("GET", f"{GATHERED}hosts"))
        _reach_next_rank(launch, local_address, store, cleanup)
        yield Met(launch.rank, hosts, store)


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


def _reach_next_rank(launch: Launch, local_address: str, store: _Client, cleanup: ExitStack) -> None:
    """Gloo aborts the process if a peer refuses it. Failing here instead leaves the watchdog to say why."""
    listener = cleanup.enter_context(socket.create_server((local_address, 0)))
    store.ask("PUT", f"/listening/{launch.rank}", json.dumps(listener.getsockname()).encode())
    peer = tuple(json.loads(store.ask("GET", f"/listening/{(launch.rank + 1) % launch.size}")))
    for _ in _tries():
        with suppress(OSError), socket.create_connection(peer, timeout=5):
            break


def _token(secret: Secret) -> str:
    """It travels in the clear, so it is not the key that signs the ranks' messages."""
    return secret.sign("rendezvous").hex()


def _authorization(secret: Secret) -> str:
    return f"Bearer {_token(secret)}"


def _address_of_store(launch: Launch, local_address: str) -> Address:
    if launch.meeting is not Meeting.MASTER:
        return local_address, 0
    try:
        address = socket.gethostbyname(os.environ["MASTER_ADDR"])
        port = int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError, OSError) as error:
        fix = "set MASTER_ADDR to rank 0's node and MASTER_PORT to a free port"
        raise UserError(f"With RANK and WORLD_SIZE, {fix} ({error}).") from None
    # One node needs only loopback. Debian resolves a host's own name to 127.0.1.1, which other nodes cannot reach.
    if launch.on_one_node or address in ("127.0.1.1", "0.0.0.0"):
        return local_address, port
    return address, port


def _serve(address: Address, size: int, secret: Secret, cleanup: ExitStack) -> Address:
    try:
        store = cleanup.enter_context(_Store(address, size, secret))
    except OSError as error:
        raise UserError(
            f"Rank 0 cannot listen on {address[0]}:{address[1]}: {error.strerror}. "
            "MASTER_ADDR must be an address of rank 0's node, and MASTER_PORT a free port."
        ) from None
    threading.Thread(target=store.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
    cleanup.callback(store.shutdown)
    return address[0], store.server_address[1]


def _check_in(rank: int, secret_file: SecretFile) -> _Client:
    """After a refusal the file may be that of an earlier attempt, so each try reads it again."""
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    for _ in _tries():
        content = secret_file.read()
        if content is None:
            continue
        secret, address = content
        store = _Client(secret, address)
        if address and store.ask_once("PUT", f"{GATHERED}hosts/{rank}", host.encode()) is not None:
            break
    return store


def _tries() -> Iterator[None]:
    """Without end. The pauses grow, so that a short wait ends soon and a long one does not flood rank 0."""
    pause = POLL_SECONDS
    while True:
        yield
        time.sleep(pause)
        pause = min(1.2 * pause, LONGEST_POLL_SECONDS)
