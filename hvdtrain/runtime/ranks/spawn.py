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
from hvdtrain.runtime.supervision.stopping import STOP_SIGNALS, wait_until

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

    for number in STOP_SIGNALS:
        signal.signal(number, relay)
    shared = {"HVDTRAIN_SPAWN": secrets.token_hex(4), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    for rank in map(str, range(size)):
        environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
        ranks.append(subprocess.Popen(line, env=environment, preexec_fn=lambda: end_with_parent(signal.SIGKILL)))
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        time.sleep(0.05)
    grace = SURVIVORS_SECONDS if Note.ATTEMPT.read() else GRACE_SECONDS
    wait_until(lambda: None not in [rank.poll() for rank in ranks], grace)
    for survivor in ranks:
        survivor.kill()
    code = next(filter(None, codes), 0)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(spawn(int(sys.argv[1]), sys.argv[2:]))
