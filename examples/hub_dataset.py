"""A Hugging Face data set, with a transform of your own: python examples/hub_dataset.py [NAME OR FOLDER]

It needs `pip install datasets`. The default is the hub's MNIST.
"""

import random
import sys

from datasets import load_dataset
from PIL import Image

import hvdtrain


def tilt(image: Image.Image) -> Image.Image:
    """The run seeds `random` for each sample, so the angles repeat on any ranks and after a resume."""
    return image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)


splits = load_dataset(sys.argv[1] if len(sys.argv) > 1 else "ylecun/mnist")
config = hvdtrain.load_config("mnist.yaml", run_dir="runs/hub", global_batch_size=32)
result = hvdtrain.train(config, train_data=splits["train"], val_data=splits["test"], transform=tilt)
print(f"{result.status}: top-1 {result.val_top1}")
