"""What grows with the number of ranks: messages in a step, and files opened. python -m benchmarks.ranks IDX_FOLDER"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.harness import execute, launcher

STEPS = 6


def observe(data: str, run_dir: str) -> None:
    """One rank: trains, and notes what it hands to Horovod in each step and what it opens on the shared disk."""
    import horovod.torch.mpi_ops as operations

    import hvdtrain

    opened = []
    steps = [Counter[str]()]
    shared = (data, run_dir, os.environ["HVDTRAIN_CACHE"])
    sys.addaudithook(
        lambda event, path: (
            opened.append(path)
            if event in ("open", "os.scandir", "os.listdir") and str(path[0]).startswith(shared)
            else None
        )
    )
    submit = operations._check_function  # every collective passes through it

    def note(factory: Any, tensor: Any) -> Any:
        is_vote = sys._getframe(1).f_locals.get("name") == "votes"
        steps[-1].update({"bytes of the vote" if is_vote else "other bytes": tensor.nbytes, "collectives": 1})
        if is_vote:
            steps.append(Counter())
        return submit(factory, tensor)

    operations._check_function = note
    hvdtrain.train(hvdtrain.load_config("mnist.yaml", data_dir=data, run_dir=run_dir, max_steps=STEPS, batch_size=128))
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        print("observed", json.dumps(steps[STEPS - 2] | Counter({"opens": len(opened)})))


def main() -> None:
    data = str(Path(sys.argv[1]).absolute())
    if len(sys.argv) > 2:
        return observe(data, sys.argv[2])
    for ranks in (2, 16):
        with tempfile.TemporaryDirectory() as folder:
            command = [*launcher(ranks), sys.executable, "-m", "benchmarks.ranks", data, f"{folder}/run"]
            output = execute(command, HVDTRAIN_CACHE=f"{folder}/cache").output
        print(f"{ranks} ranks, as rank 1 saw it:", output.partition("observed")[2].splitlines()[0])


if __name__ == "__main__":
    main()
