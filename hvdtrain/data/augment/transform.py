"""--transform: a callable from a PIL image to a PIL image, applied to training images after the crop."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
from PIL import Image

from hvdtrain.components import factories
from hvdtrain.components.factories import Component
from hvdtrain.components.generators import own_generators
from hvdtrain.config import Config
from hvdtrain.errors import UserError
from hvdtrain.runtime.seeding import Generator, seeded

SHIPPED = {
    "augmix": "torchvision.transforms:AugMix",
    "autoaugment": "torchvision.transforms:AutoAugment",
    "color_jitter": "torchvision.transforms:ColorJitter",
}
TRIALS = 16


def find_transform(config: Config, own: Any = None) -> Component | None:
    if config.transform is None and own is None:
        if config.transform_options:
            raise UserError("transform_options are given, but no transform. Name one with --transform.")
        return None
    return factories.resolve("transform", config.transform or "", config.transform_options, SHIPPED, own)


class Transform:
    def __init__(self, component: Component, config: Config) -> None:
        self._component = component
        with seeded(config.seed):
            self._function = component.make(offered={"config": config})
        if not callable(self._function):
            raise component.mistake(f"came out as {type(self._function).__name__}.")

    def __getstate__(self) -> dict[str, Any]:
        """A worker imports modules anew, and must find their generators itself."""
        return {name: value for name, value in vars(self).items() if name != "_generators"}

    @cached_property
    def _generators(self) -> list[Generator]:
        return own_generators(self._function)

    def apply(self, pixels: np.ndarray, seed: int) -> None:
        """Changes `pixels` in place."""
        image = Image.fromarray(pixels[..., 0].copy() if pixels.shape[2] == 1 else pixels)
        with seeded(seed, self._generators), self._component.blamed("failed on an image"):
            changed = self._function(image)
        if not isinstance(changed, Image.Image):
            raise self._component.mistake(
                f"gives {type(changed).__name__}. The run makes the tensors, and normalises them."
            )
        if changed.size != image.size:
            raise self._component.mistake(f"turns an image of {image.size} into one of {changed.size}.")
        pixels[...] = np.asarray(changed.convert(image.mode)).reshape(pixels.shape)

    def check(self, shape: tuple[int, ...], in_workers: bool) -> Iterator[str]:
        """Raises for a broken contract, and gives a warning for a guarantee that is lost."""
        if in_workers:
            with self._component.blamed("cannot be sent to the loader processes, which --num-workers 0 does without"):
                cloudpickle.dumps(self)
        noise = np.random.RandomState(0).randint(0, 256, shape, np.uint8)
        for seed in range(TRIALS):
            first = noise.copy()
            second = noise.copy()
            self.apply(first, seed)
            self.apply(second, seed)
            if not np.array_equal(first, second):
                yield self._component.warning(
                    "gives two results from one seed, so the run loses exact resume, and its weights depend on ranks "
                    "and workers. Make its generators once and not for each image, and keep no other state."
                )
                return
