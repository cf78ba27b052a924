"""A researcher's folder: a config and a model of their own, both of which a test may edit."""

from pathlib import Path

from tests.support.samples import write_files

CONFIG = """\
data_dir: {data}
model: lab.net:build
image_size: 16
global_batch_size: 12
micro_batch_size: 6
epochs: 4
lr: 0.05
warmup_epochs: 1
threads: 1
log_steps: 1
"""
NET = """\
from pathlib import Path

from torch import nn

from tests.support.models import Faulty


def build(num_classes):
    from .layers import ACTIVATION

    width = int(Path(__file__).with_name("width.txt").read_text())
    features = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), ACTIVATION(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Faulty(*features, nn.Dropout(0.1), nn.Linear(width, num_classes))
"""
LAYERS = "from torch import nn\n\nACTIVATION = nn.ReLU\n"
STEPS_PER_EPOCH = 4


def write_project(data):
    files = {"exp.yaml": CONFIG.format(data=data), "lab/net.py": NET, "lab/layers.py": LAYERS, "lab/width.txt": "8"}
    write_files(Path(), files)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def edit_for_the_next_experiment():
    edit("exp.yaml", "lr: 0.05", "lr: 0.2")
    edit("lab/layers.py", "nn.ReLU", "nn.Tanh  # and longer")
