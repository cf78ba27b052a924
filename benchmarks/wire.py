"""Bytes between four network namespaces for each way of combining work. As root: python -m benchmarks.wire"""

import os
import sys
import tempfile

from benchmarks.harness import execute
from tests.support.hosts import make_hosts

RANKS = 4
SHORT = 2
LONG = 42
WAYS = {
    "allreduce": ["--sync", "allreduce"],
    "fp16 allreduce": ["--sync", "allreduce", "--fp16-allreduce"],
    "gossip every 2 steps": [],
    "gossip every 8 steps": ["--gossip-period", "8"],
}


def main() -> None:
    print(f"The MLP on {RANKS} ranks; the difference between runs of {LONG} and {SHORT} steps.\n")
    print("| | MB sent by a rank in a step |\n|---|---|")
    with make_hosts(RANKS) as hosts, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, flags in WAYS.items():
            sent = []
            for steps in (SHORT, LONG):
                before = hosts.bytes_sent()
                job = ["--config", "mnist-gossip.yaml", "--synthetic", "--batch-size", 32, "--max-steps", steps, *flags]
                execute([*hosts.launch(sys.executable), *job], OMPI_MCA_btl_tcp_if_include="10.77.0.0/24")
                sent.append(hosts.bytes_sent() - before)
            print(f"| {name} | {(sent[1] - sent[0]) / (LONG - SHORT) / RANKS / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
