"""A focal loss, on MNIST cut down to a long tail: python examples/focal_loss.py [FOLDER FOR THE DATA]"""

import sys

import torch
from torch.utils.data import Subset
from torchvision.datasets import MNIST

import hvdtrain


class FocalLoss:
    takes_class_numbers = True  # under mixup, it is then called once for each of the two labels

    def __init__(self, num_classes: int, gamma: float = 2) -> None:
        self.gamma = gamma

    def __call__(self, scores: torch.Tensor, labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        surprise = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
        return (1 - torch.exp(-surprise)) ** self.gamma * surprise


folder = sys.argv[1] if len(sys.argv) > 1 else "data"
train = MNIST(folder, download=True)
val = MNIST(folder, train=False)
chance = 0.01 ** (train.targets / 9)  # all of the zeros, and one in a hundred of the nines
kept = torch.rand(len(train), generator=torch.Generator().manual_seed(0)) < chance
long_tail = Subset(train, kept.nonzero().flatten().tolist())

settings = {"label_smoothing": 0, "clip_grad_norm": None, "global_batch_size": 32, "best_by": "balanced_accuracy"}
config = hvdtrain.load_config("mnist.yaml", run_dir="runs/focal", loss_options={"gamma": 1.5}, **settings)
hvdtrain.train(config, loss=FocalLoss, train_data=long_tail, val_data=val)
