"""timm's RandAugment, made to draw from a sample's own generator."""

import importlib.metadata
import importlib.util
import threading
from functools import lru_cache
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from hvdtrain.data.loading.decoding import to_pil


def rand_augment(pixels: np.ndarray, policy: str, fill: tuple[int, ...], resample: str, random: Random) -> np.ndarray:
    """`fill` is the colour of the corners that a rotation lays bare."""
    channels = pixels.shape[2]
    module, augment = _copy_for_thread(threading.get_ident(), policy, (fill * channels)[:channels], resample)
    module.random = random
    image = to_pil(pixels)
    weights = [1.0] * len(augment.ops) if augment.choice_weights is None else list(augment.choice_weights)
    for _ in range(augment.num_layers):
        (chosen,) = random.choices(range(len(weights)), weights)
        image = augment.ops[chosen](image)
        if augment.choice_weights is not None:  # timm's weighted policies repeat no operation
            weights[chosen] = 0
    return np.asarray(image).reshape(pixels.shape)


@lru_cache(maxsize=256)
def _copy_for_thread(thread: int, policy: str, fill: tuple[int, ...], resample: str) -> tuple[Any, Any]:
    """timm's operations draw from their module's `random`, so each thread runs a copy of that module.

    This also saves every loader process the seconds that importing all of timm takes.
    """
    path = importlib.metadata.distribution("timm").locate_file("timm/data/auto_augment.py")
    spec = importlib.util.spec_from_file_location("timm.data.auto_augment", str(path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    looks = {"img_mean": fill, "interpolation": Image.Resampling[resample.upper()]}
    return module, module.rand_augment_transform(policy, looks)
