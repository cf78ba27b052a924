"""The programs in examples/ run as they are, and learn."""

import json
from pathlib import Path

import safetensors
from PIL import Image

from tests.support import jobs, samples
from tests.support.jobs import metrics, summary, weights

EXAMPLES = jobs.PROJECT / "examples"
# In one process, since importing torch is most of the time.
RUN_EACH = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 40 for path in EXAMPLES.glob("*.py"))


def test_the_examples_learn():
    digits = samples.write_idx(Path("data/MNIST/raw"), 320, 50, name="{split}-{part}-idx{rank}-ubyte")
    for split, count in (("train", 320), ("test", 50)):
        pictures = enumerate(zip(*samples.digit_arrays(count, seed=count), strict=True))
        files = {f"{label}/{n}.png": samples.encoded(Image.fromarray(pixels), "PNG") for n, (pixels, label) in pictures}
        samples.write_files(Path("pictures", split), files)
    folders = {"focal_loss": "data", "hub_dataset": "pictures"}
    commands = [[str(path), str(folders.get(path.stem, digits))] for path in sorted(EXAMPLES.glob("*.py"))]
    offline = {"HF_HUB_OFFLINE": 1, "HF_HOME": Path("hub").absolute()}
    job = jobs.run(jobs.PYTHON, "-c", RUN_EACH, json.dumps(commands), env=offline)

    assert len(commands) == 5 and "WARNING: The " not in job.output
    top1 = {run.name: summary(run)["val_top1"] for run in Path("runs").iterdir()}
    assert top1.pop("focal") > 20 and summary("runs/focal")["train_samples"] < 120
    assert len(top1) == 5 and min(top1.values()) > 60, top1
    assert metrics("runs/student", having="train_loss_soft") and metrics("runs/lion", having="weight_norm")
    assert metrics("runs/two-heads", having="train_loss_auxiliary")
    assert [len(weights(f"runs/{run}")["1.bias"]) for run in ("teacher", "student")] == [512, 16]
    with safetensors.safe_open("runs/student/model.safetensors", "pt") as student:
        assert len(student.keys()) == 4
