"""Turns a picture into a training or validation crop. Every random choice comes from the generator passed in."""

import math
from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
import torch

from hvdtrain.config.values import width_for
from hvdtrain.data.augment.rand_augment import rand_augment
from hvdtrain.data.augment.transform import Transform
from hvdtrain.data.loading.decoding import Picture, to_pil

Box = tuple[int, int, int, int]  # top, left, height, width
CROP_ASPECTS = (math.log(3 / 4), math.log(4 / 3))
ERASE_AREAS = (0.02, 0.33)
ERASE_ASPECTS = (math.log(0.3), math.log(3.3))
ATTEMPTS = 10
MAX_RESIZED_ASPECT = 8
MAGNITUDE_BINS = 31
# TrivialAugmentWide's operations: the weakest and the strongest magnitude, and whether it takes either sign.
OPERATIONS = {
    "Identity": (0, 0, False),
    **dict.fromkeys(["ShearX", "ShearY"], (0, 0.99, True)),
    **dict.fromkeys(["TranslateX", "TranslateY"], (0, 32, True)),
    "Rotate": (0, 135, True),
    **dict.fromkeys(["Brightness", "Color", "Contrast", "Sharpness"], (0, 0.99, True)),
    "Posterize": (8, 2, False),
    "Solarize": (255, 0, False),
    **dict.fromkeys(["AutoContrast", "Equalize"], (0, 0, False)),
}


@dataclass(frozen=True)
class Augmentation:
    resize_ratio: float  # without a random crop: the shorter side, over the side of the central crop
    random_crop: bool = False
    crop_min_area: float = 0.08
    flip: bool = False
    trivial_augment: bool = False
    random_erasing: float = 0
    erase_colour: tuple[int, ...] = (0,)
    interpolation: str = "bilinear"
    squash: bool = False
    rounds_crop_down: bool = False
    rand_augment: str | None = None
    transform: Transform | None = None
    alternate_flip: bool = False
    shift: int = 0
    aspect: float = 1  # the width over the height. A `side` is the height
    pad: bool = False

    @property
    def is_random(self) -> bool:
        policies = [self.trivial_augment, self.rand_augment, self.transform]
        return any([self.random_crop, self.flip, self.shift, self.random_erasing, *policies])

    def width(self, side: int) -> int:
        return width_for(side, self.aspect)

    def apply(self, picture: Picture, side: int, random: Random, out: np.ndarray, turn: bool | None = None) -> None:
        """`turn` says whether it is this picture's turn to be flipped, where that is not left to chance."""
        flipped = self.flip and (random.random() < 0.5 if turn is None else turn)
        if self.random_crop:
            box = crop_box(picture.height, picture.width, self.crop_min_area, random, self.aspect)
            top, _, height, width = box
            pixels, factor = picture.quick(
                may_shrink_by=min(height / side, width / self.width(side)), rows=top + height
            )
            top, left, height, width = (number // factor for number in box)
            pixels = pixels[top : top + height, left : left + width]
            pixels = resize(pixels, side, self.width(side), flipped, self.interpolation)
        else:
            pixels = self._fitted(picture.exact(), side)
            pixels = pixels[:, ::-1] if flipped else pixels
        if self.shift:
            pixels = shifted(pixels, self.shift, random)
        if self.trivial_augment:
            pixels = apply_operation(pixels, *draw_operation(random))
        if self.rand_augment:
            pixels = rand_augment(pixels, self.rand_augment, self.erase_colour, self.interpolation, random)
        out[...] = pixels
        if self.transform:
            self.transform.apply(out, seed=below(2**32, random))
        if random.random() < self.random_erasing:
            top, left, height, width = erase_box(side, self.width(side), random)
            out[top : top + height, left : left + width] = self.erase_colour[: out.shape[2]]

    def _fitted(self, pixels: np.ndarray, side: int) -> np.ndarray:
        if self.pad:
            return padded(pixels, side, self.width(side), self.interpolation)
        resized = round(side * self.resize_ratio)
        return central_crop(pixels, side, resized, self.interpolation, self.squash, self.rounds_crop_down, self.aspect)


def resize(pixels: np.ndarray, height: int, width: int, flipped: bool = False, mode: str = "bilinear") -> np.ndarray:
    """Resizes with antialiasing."""
    if pixels.shape[:2] == (height, width) and not flipped:
        return pixels
    # One image is too small for torch's thread pool, which a copy inside torch would start on every loader thread.
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    if pixels.shape[:2] != (height, width):
        image = torch.nn.functional.interpolate(image, (height, width), mode=mode, antialias=True)
    if flipped:
        image = image.flip(3)
    return image[0].permute(1, 2, 0).numpy()


def central_crop(
    pixels: np.ndarray,
    side: int,
    shorter_side: int,
    interpolation: str = "bilinear",
    squash: bool = False,
    rounds_down: bool = False,
    aspect: float = 1,
) -> np.ndarray:
    """torchvision's Resize, then CenterCrop. The image is resized to cover a box, or with `squash` to fill it."""
    box = (shorter_side, width_for(shorter_side, aspect))
    crop = (side, width_for(side, aspect))
    if squash:
        return _middle(resize(pixels, *box, mode=interpolation), *crop, rounds_down)
    tight = int(pixels.shape[1] * box[0] < pixels.shape[0] * box[1])  # the axis along which it only just covers it
    shorter = pixels.shape[tight]
    longest = math.ceil(shorter * MAX_RESIZED_ASPECT * max(aspect, 1 / aspect))
    pixels = _middle(pixels, *(min(length, longest) for length in pixels.shape[:2]))
    height, width = (int(box[tight] * length / shorter) for length in pixels.shape[:2])
    return _middle(resize(pixels, height, width, mode=interpolation), *crop, rounds_down)


def padded(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """The whole image in its own proportions, centred on black."""
    scale = min(height / pixels.shape[0], width / pixels.shape[1])
    inner = [max(1, round(length * scale)) for length in pixels.shape[:2]]
    canvas = np.zeros((height, width, pixels.shape[2]), np.uint8)
    _middle(canvas, inner[0], inner[1], rounds_down=True)[...] = resize(pixels, inner[0], inner[1], mode=interpolation)
    return canvas


def _middle(pixels: np.ndarray, height: int, width: int, rounds_down: bool = False) -> np.ndarray:
    rounded = math.floor if rounds_down else round
    top = rounded((pixels.shape[0] - height) / 2)
    left = rounded((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width]


def shifted(pixels: np.ndarray, most: int, random: Random) -> np.ndarray:
    """As a random crop from the picture with a reflected margin."""
    for axis, length in enumerate(pixels.shape[:2]):
        first = below(2 * most + 1, random)
        pixels = pixels.take(_with_reflected_margin(length, most)[first : first + length], axis)
    return pixels


@cache
def _with_reflected_margin(length: int, margin: int) -> np.ndarray:
    return np.pad(np.arange(length), margin, "reflect")


def crop_box(height: int, width: int, min_area: float, random: Random, usual_aspect: float = 1) -> Box:
    """Distributed as torchvision's RandomResizedCrop."""
    for _ in range(ATTEMPTS):
        area = height * width * random.uniform(min_area, 1)
        aspect = usual_aspect * math.exp(random.uniform(*CROP_ASPECTS))
        box_height = round(math.sqrt(area / aspect))
        box_width = round(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = below(height - box_height + 1, random)
            left = below(width - box_width + 1, random)
            return top, left, box_height, box_width
    box_height = min(height, max(1, round(width * 4 / 3 / usual_aspect)))
    box_width = min(width, max(1, round(height * 4 / 3 * usual_aspect)))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


def erase_box(height: int, width: int, random: Random) -> Box:
    """Distributed as torchvision's RandomErasing."""
    for _ in range(ATTEMPTS):
        area = height * width * random.uniform(*ERASE_AREAS)
        aspect = math.exp(random.uniform(*ERASE_ASPECTS))
        box_height = round(math.sqrt(area * aspect))
        box_width = round(math.sqrt(area / aspect))
        if box_height < height and box_width < width:
            top = below(height - box_height + 1, random)
            left = below(width - box_width + 1, random)
            return top, left, box_height, box_width
    return 0, 0, 0, 0


def draw_operation(random: Random) -> tuple[str, float]:
    name = list(OPERATIONS)[below(len(OPERATIONS), random)]
    weakest, strongest, signed = OPERATIONS[name]
    magnitude = weakest + (strongest - weakest) * below(MAGNITUDE_BINS, random) / (MAGNITUDE_BINS - 1)
    if signed and random.random() < 0.5:
        magnitude = -magnitude
    return name, magnitude


def apply_operation(pixels: np.ndarray, name: str, magnitude: float) -> np.ndarray:
    from torchvision.transforms import functional  # slow to import, and most recipes never need it

    image = to_pil(pixels)
    smooth = {"interpolation": functional.InterpolationMode.BILINEAR}
    along_axis = [1, 0] if name.endswith("X") else [0, 1]
    if name.startswith("Shear"):
        angles = [math.degrees(math.atan(magnitude)) * axis for axis in along_axis]
        image = functional.affine(image, 0, [0, 0], 1, angles, center=[0, 0], **smooth)
    elif name.startswith("Translate"):
        image = functional.affine(image, 0, [int(magnitude) * axis for axis in along_axis], 1, [0, 0], **smooth)
    elif name == "Rotate":
        image = functional.rotate(image, magnitude, **smooth)
    elif name in ("Brightness", "Color", "Contrast", "Sharpness"):
        quality = "saturation" if name == "Color" else name.lower()
        image = getattr(functional, f"adjust_{quality}")(image, 1 + magnitude)
    elif name == "Posterize":
        image = functional.posterize(image, round(magnitude))
    elif name == "Solarize":
        image = functional.solarize(image, magnitude)
    elif name != "Identity":
        image = getattr(functional, name.lower())(image)
    return np.asarray(image).reshape(pixels.shape)


def below(limit: int, random: Random) -> int:
    """Python promises that random() gives the same numbers in every version, but not that randrange() does."""
    return int(random.random() * limit)
