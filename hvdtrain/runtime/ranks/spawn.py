"""A launcher for one host that has no other: python -m hvdtrain.runtime.ranks.spawn RANKS COMMAND..."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time

from hvdtrain.runtime.supervision.batch_script import Note
from hvdtrain.runtime.supervision.rescue import SURVIVORS_SECONDS
from hvdtrain.runtime.supervision.stopping import signals_to_catch, wait_until

PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 5  # for the other ranks to say why one of them left, where they have no run to save


def command(ranks: int) -> list[str]:
    return [sys.executable, "-m", "hvdtrain.runtime.ranks.spawn", str(ranks)]


def end_with_parent(number: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def spawn(size: int, line: list[str]) -> int:
    """Passes stop signals on, and ends every rank once one has failed. Returns that one's exit code."""
    ranks: list[subprocess.Popen[bytes]] = []

    def relay(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in signals_to_catch():
        signal.signal(number, relay)
    shared = {"HVDTRAIN_SPAWN": secrets.token_hex(4), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    for rank in map(str, range(size)):
        environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
        ranks.append(subprocess.Popen(line, env=environment, preexec_fn=lambda: end_with_parent(signal.SIGKILL)))
    code = _wait_for_first_failure(ranks)
    grace = SURVIVORS_SECONDS if Note.ATTEMPT.read() else GRACE_SECONDS
    wait_until(lambda: all(rank.poll() is not None for rank in ranks), grace)
    for survivor in ranks:
        survivor.kill()
    return as_exit_code(code)


def as_exit_code(code: int) -> int:
    """Of a process, as a shell gives it."""
    return code if code >= 0 else 128 - code


def _wait_for_first_failure(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Returns its exit code, or 0 once all ranks have finished."""
    while True:
        codes = [rank.poll() for rank in ranks]
        failures = [code for code in codes if code]
        if failures:
            return failures[0]
        if None not in codes:
            return 0
        time.sleep(0.05)


if __name__ == "__main__":
    sys.exit(spawn(int(sys.argv[1]), sys.argv[2:]))
