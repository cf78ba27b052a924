"""ResNet-50 on one GPU: real JPEGs beside tuned PyTorch on ready tensors. python -m benchmarks.device CLASS_FOLDERS"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import resnet
from benchmarks.harness import describe_machine, in_turn, print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--passes", type=int, nargs="+", default=[256, 32])
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp16"], choices=resnet.PRECISIONS)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--steps", type=int, help="timed steps [16,384 images' worth, and at most 300]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="torch.compile for both")
    options = parser.parse_args()
    for batch, precision in product(options.passes, options.precisions):
        warmup = max(1, (options.steps or min(300, 16384 // batch)) // 2)
        work = resnet.Work(1, options.side, batch, warmup, 2 * warmup, precision, options.compile)
        with tempfile.TemporaryDirectory() as name:
            resnet.link_data(work, options.data, data := Path(name))
            contestants = {
                "hvdtrain": partial(resnet.ours, work, data, []),
                "tuned PyTorch on ready tensors": partial(resnet.peer, work, data, "limit", {}),
            }
            results = in_turn(contestants, options.rounds)
        print(f"\n{describe_machine()}; {work}: median (range)\n")
        print_table(results, ["images/s", "peak MiB of a rank"], "first / this")


if __name__ == "__main__":
    main()
