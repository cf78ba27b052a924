"""For comparing another library's weights in hvdtrain with the same weights at home."""

import numpy as np
import torch
from PIL import Image

from hvdtrain import load_config
from tests.support.using import predict

CLASSES = ["ant", "bee", "fly"]


def photo():
    """Its margins around a central crop are uneven, and it changes from one pixel to the next."""
    pixels = np.random.RandomState(0).randint(0, 256, (15, 22, 3), np.uint8)
    image = Image.fromarray(pixels).resize((89, 60), Image.Resampling.NEAREST)
    image.save("photo.png")
    return image


@torch.no_grad()
def shaken(network, deviation=0.2):
    """With weights whose answer depends on the image."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter += deviation * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def probabilities(name, classes=None, **settings):
    """Of photo.png, by class."""
    (result,) = predict(name, ["photo.png"], load_config(**settings), 9, classes)
    return {each["class"]: each["probability"] for each in result["predictions"]}


def assert_predicts(name, logits, classes=CLASSES, tolerance=2e-4, **settings):
    expected = dict(zip(classes, logits.softmax(1)[0].tolist(), strict=True))
    assert 100 * tolerance < max(expected.values()) < 1 - 10 * tolerance, "so sure an answer would hide a difference"
    found = probabilities(name, **settings)
    assert found.keys() == expected.keys()
    assert max(abs(found[each] - expected[each]) for each in classes) < tolerance, (found, expected)
