"""ResNet-50 on one GPU: real JPEGs beside tuned PyTorch on ready tensors. python -m benchmarks.device CLASS_FOLDERS

Each result is printed as soon as it is known, so a command that is cut short has lost only the rest.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import resnet
from benchmarks.harness import describe_machine
from benchmarks.rounds import in_turn, print_table

TURNS = 2  # timed; one more warms up


def measure(work: resnet.Work, name: str, entrant: resnet.Entrant) -> tuple[float, float]:
    throughput, peak = resnet.play_round(work, {name: entrant}, [name])[name]
    print(f"{work}: {name}: {throughput:,.1f} images/s", flush=True)
    return throughput, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--passes", type=int, nargs="+", default=[256, 32], help="micro-batch sizes")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp16"], choices=resnet.PRECISIONS)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--steps", type=int, help="timed steps [16,384 images' worth, and at most 300]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="torch.compile for both")
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    for batch, precision in product(options.passes, options.precisions):
        steps = max(1, (options.steps or min(300, 16384 // batch)) // TURNS)
        work = resnet.Work(1, options.side, batch, steps, TURNS, precision, options.compile)
        with tempfile.TemporaryDirectory() as folder:
            resnet.link_data(work, options.data, data := Path(folder))
            entrants: dict[str, resnet.Entrant] = {
                "hvdtrain": partial(resnet.ours, work, data, []),
                "tuned PyTorch on ready tensors": partial(resnet.peer, work, data, "limit", {}),
            }
            contestants = {name: partial(measure, work, name, entrant) for name, entrant in entrants.items()}
            results = in_turn(contestants, options.rounds)
        print()
        print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
