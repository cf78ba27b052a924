"""The models of the three examples. A port leaves them as they are."""

import torch
from torch import nn

CONTEXT = 32
NOISE = 32


class CharTransformer(nn.Module):
    def __init__(self, letters: int, dropout: float, width: int = 96) -> None:
        super().__init__()
        self.letters = nn.Embedding(letters, width)
        self.places = nn.Parameter(torch.zeros(CONTEXT, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, letters)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        return self.head(self.blocks(self.letters(text) + self.places, mask, is_causal=True))


def make_generator() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (NOISE, 1, 1)), nn.ConvTranspose2d(NOISE, 128, 4)]
    for inputs, outputs in ((128, 64), (64, 32), (32, 1)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def make_discriminator() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)]
    for inputs, outputs in ((32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(128, 1, 4), nn.Flatten(0))


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.fine = _block(1, 16)
        self.coarse = nn.Sequential(_block(16, 32, 2), _block(32, 64, 2), _block(64, 64), _block(64, 16))
        self.head = nn.Sequential(_block(32, 16), nn.Conv2d(16, classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.fine(images)
        coarse = nn.functional.interpolate(self.coarse(fine), scale_factor=4)
        return self.head(torch.cat([fine, coarse], 1))
