"""What a step costs the host, on 2 ranks of a ResNet-50 with next to no arithmetic. python -m benchmarks.host"""

import argparse
from collections.abc import Callable
from functools import partial

from benchmarks import resnet
from benchmarks.harness import describe_machine, in_turn, print_table

WORK = resnet.Work(ranks=2, side=32, batch=2, warmup=50, steps=150, precision="fp32", model="benchmarks.peer:thin")
PEERS = ("tuned DDP", "yielding Horovod", "limit")


def milliseconds(measure: Callable[[], tuple[float, float]]) -> tuple[float]:
    return (1e3 * WORK.ranks * WORK.batch / measure()[0],)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    options = parser.parse_args()
    contestants = {"hvdtrain": partial(resnet.ours, WORK, None, ["--lr=1e-9"])}
    contestants |= {name: partial(resnet.peer, WORK, None, *resnet.PEERS[name]) for name in options.peers}
    results = in_turn({name: partial(milliseconds, each) for name, each in contestants.items()}, options.rounds)
    print(f"{describe_machine()}; {WORK}: median (range)\n")
    print_table(results, ["ms a step"], "first / this")


if __name__ == "__main__":
    main()
