"""The shipped models. Neither of MNIST's has BatchNorm, so the number of ranks does not change their results."""

import math

import torch
from torch import nn

from hvdtrain.models.airbench import Airbench93


class MnistCnn(nn.Module):
    def __init__(self, num_classes: int, channels: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(channels, 16, 5, padding=2),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 5),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
        )
        width = 32 * math.prod(max(1, (side // 2 - 4) // 2) for side in shape)
        self.classifier = nn.Sequential(
            nn.Flatten(),
            nn.Linear(width, 128),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(128, num_classes),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(images))


class Mlp(nn.Sequential):
    """784-1024-1024-1024-10 on MNIST."""

    def __init__(self, num_classes: int, channels: int, shape: tuple[int, int]) -> None:
        layers: list[nn.Module] = [nn.Flatten(), nn.Dropout(0.2)]
        for inputs in (channels * math.prod(shape), 1024, 1024):
            hidden = nn.Linear(inputs, 1024)
            nn.init.kaiming_normal_(hidden.weight, nonlinearity="relu")
            layers += [hidden, nn.ReLU(), nn.Dropout(0.5)]
        super().__init__(*layers, nn.Linear(1024, num_classes))


SMALL_MODELS = {"mnist_cnn": MnistCnn, "mlp": Mlp, "airbench93": Airbench93}
