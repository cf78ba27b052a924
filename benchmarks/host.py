"""What a step costs the host, on 2 ranks of a ResNet-50 with next to no arithmetic. python -m benchmarks.host"""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks import resnet
from benchmarks.harness import describe_machine
from benchmarks.rounds import add_rounds_option, print_table, repeat

WORK = resnet.Work(ranks=2, side=32, batch=2, steps=30, turns=12, precision="fp32", model="benchmarks.peer:thin")
PEERS = ("tuned DDP", "yielding Horovod", "limit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds_option(parser)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--micro-batches", type=int, default=1, help="for each rank in a step [1]")
    options = parser.parse_args()
    work = replace(WORK, micro_batches=options.micro_batches)
    entrants: dict[str, resnet.Entrant] = {"hvdtrain": partial(resnet.ours, work, None, ["--lr=1e-9"])}
    entrants |= {name: partial(resnet.peer, work, None, *resnet.PEERS[name]) for name in options.peers}

    def milliseconds(order: list[str]) -> dict[str, tuple[float]]:
        played = resnet.play_round(work, entrants, order)
        return {name: (1e3 * work.global_batch / throughput,) for name, (throughput, _) in played.items()}

    results = repeat(list(entrants), milliseconds, options.rounds)
    print(f"{describe_machine()}; {work}\n")
    print_table(results, ["ms a step"], "first / this")


if __name__ == "__main__":
    main()
