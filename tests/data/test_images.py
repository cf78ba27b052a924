"""Decoding gives what a viewer shows, and augmentation agrees with torchvision."""

import importlib.util
import struct
import sys
import zlib
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import autoaugment

from hvdtrain.data.augment import policies
from hvdtrain.data.loading import decoding
from hvdtrain.data.loading.decoding import MAX_IMAGE_BYTES, UnreadableImage, read_bytes
from tests.support.samples import encoded, photo

IMAGE = photo(0, seed=1, size=(120, 90))
GREY = IMAGE.convert("L")
UNDO_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # the Image.Transpose that a camera applied


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(IMAGE.transpose(UNDO_ORIENTATION[orientation]), quality=98, exif=exif)


def half_transparent():
    image = IMAGE.convert("RGBA")
    image.putalpha(128)
    return encoded(image, "PNG")


def distance(pixels, expected):
    return np.abs(pixels.astype(float) - np.asarray(expected, float)).mean()


VARIANTS = {
    "cmyk": (encoded(IMAGE.convert("CMYK"), quality=98), IMAGE),
    "grey": (encoded(GREY, quality=98), GREY.convert("RGB")),
    "progressive": (encoded(IMAGE, quality=98, progressive=True), IMAGE),
    "png": (encoded(IMAGE, "PNG"), IMAGE),
    "webp": (encoded(IMAGE, "WEBP", lossless=True), IMAGE),
    "16-bit": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY.convert("RGB")),
    "float to 1": (encoded(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY.convert("RGB")),
    "float to 255": (encoded(GREY.convert("F"), "TIFF"), GREY.convert("RGB")),
    "palette": (encoded(IMAGE.quantize(), "PNG"), IMAGE.quantize().convert("RGB")),
    "alpha": (half_transparent(), np.asarray(IMAGE) / 2 + 127),
    "bad exif": (encoded(IMAGE, quality=98, exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk"), IMAGE),
    "trailing bytes": (encoded(IMAGE, quality=98) + b"junk", IMAGE),
    **{f"orientation {number}": (turned(number), IMAGE) for number in UNDO_ORIENTATION},
}


@pytest.fixture(params=["simplejpeg", "Pillow"])
def decoder(request, monkeypatch):
    """The module as it imports with simplejpeg, and where that cannot be imported."""
    if request.param == "Pillow":
        monkeypatch.setitem(sys.modules, "simplejpeg", None)
    else:
        pytest.importorskip("simplejpeg")
    module = importlib.util.module_from_spec(decoding.__spec__)
    decoding.__spec__.loader.exec_module(module)
    assert request.param == module.JPEG_DECODER
    return module


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_the_decoder_shrinks_a_jpeg_as_far_as_it_may(factor, decoder):
    image = photo(0, seed=1, size=(403, 301))
    pixels, shrunk = decoder.Picture(encoded(image, quality=98)).quick(1.9 * factor)
    assert shrunk == factor and distance(pixels, image.reduce(factor)) < 3


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("options", "skips_rows"),
    [
        *[({"subsampling": kind}, True) for kind in ("4:4:4", "4:2:2", "4:2:0")],
        ({"progressive": True}, False),
        ({"restart_marker_rows": 1}, False),
    ],
    ids=str,
)
def test_leaving_off_the_rows_below_a_crop_changes_no_pixel(options, skips_rows, factor):
    pytest.importorskip("simplejpeg")
    for image in (IMAGE, GREY, photo(0, seed=2, size=(17, 131))):
        picture = decoding.Picture(encoded(image, **options))
        whole = picture.quick(factor)[0]
        for rows in range(1, image.height + 1):
            top, shrunk = picture.quick(factor, rows)
            assert shrunk == factor and len(top) >= rows // factor and np.array_equal(top, whole[: len(top)])
        assert (len(picture.quick(factor, 40)[0]) < len(whole)) == skips_rows


def test_damage_anywhere_leaves_an_image_as_readable_as_it_is_whole():
    def outcome(content, rows):
        try:
            return decoding.Picture(content).quick(1, rows)[0].shape[1]
        except UnreadableImage:
            return "unreadable"

    good = encoded(IMAGE, quality=95)
    damaged = [good[:at] + rest for at in range(0, len(good), 41) for rest in (b"", b"\xff\x55" + good[at:])]
    assert [outcome(content, 20) for content in damaged] == [outcome(content, None) for content in damaged]
    assert outcome(good[:-200], 20) == "unreadable"


@pytest.mark.parametrize("image", [IMAGE, GREY], ids=["colour", "grey"])
def test_an_encoded_jpeg_shows_its_pixels(image, decoder):
    content = decoder.encode_jpeg(np.atleast_3d(image), 98)
    assert content.startswith(b"\xff\xd8") and distance(decoder.Picture(content).exact(), image.convert("RGB")) < 2


@pytest.mark.parametrize("name", VARIANTS)
def test_the_picture_that_a_viewer_shows(name, decoder):
    content, expected = VARIANTS[name]
    picture = decoder.Picture(content)
    assert (picture.height, picture.width) == (90, 120)
    assert distance(picture.exact(), expected) < 2 and distance(picture.quick(1)[0], expected) < 3


@pytest.mark.parametrize("name", ["grey", "progressive", "cmyk", "orientation 6"])
def test_a_jpeg_may_lack_its_end_marker_but_no_row(name):
    pytest.importorskip("simplejpeg")
    whole = VARIANTS[name][0]
    for decode in (decoding.Picture.exact, lambda picture: picture.quick(2, 40)[0][:20]):
        assert np.array_equal(decode(decoding.Picture(whole[:-2])), decode(decoding.Picture(whole)))
        with pytest.raises(UnreadableImage, match="truncated"):
            decode(decoding.Picture(whole[:-60]))


@pytest.mark.parametrize("pixels", [np.float32([[-1, 4000]]), np.float32([[0, np.nan]]), np.int32([[0, 2**20]])])
def test_deep_values_with_no_known_white_are_not_clipped(pixels):
    with pytest.raises(UnreadableImage, match="its values run from"):
        decoding.Picture(encoded(Image.fromarray(pixels), "TIFF"))


def bomb():
    png = bytearray(encoded(IMAGE, "PNG"))
    png[16:24] = struct.pack(">2I", 12000, 12000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"<html>", "not an image"), (encoded(IMAGE)[:1200], "truncated"), (bomb(), "over the limit")],
    ids=["empty", "html", "cut", "huge"],
)
def test_an_unreadable_image_says_why(content, reason, decoder):
    for decode in (decoder.Picture.exact, lambda picture: picture.quick(2)):
        with pytest.raises(decoder.UnreadableImage, match=reason):
            decode(decoder.Picture(content))


def test_a_huge_file_is_refused_unread():
    with open("huge.jpg", "wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(UnreadableImage, match="over the limit"):
        read_bytes("huge.jpg")


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (64, 91), (257, 256), (1200, 300)])
def test_validation_crops_match_torchvision_s(size):
    pixels = np.random.RandomState(0).randint(0, 256, (*size[::-1], 3), np.uint8)
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(Image.fromarray(pixels)))
    assert np.abs(policies.central_crop(pixels, 224, 256).astype(int) - np.asarray(expected)).max() <= 2


def assert_same_distribution(ours, theirs):
    torch.manual_seed(0)
    random = Random(0)
    first, second = np.array([ours(random) for _ in range(3000)]), np.array([theirs() for _ in range(3000)])
    assert all(ks_2samp(first[:, n], second[:, n], method="asymp").pvalue > 1e-3 for n in range(first.shape[1]))


@pytest.mark.parametrize("shape", [(375, 500), (40, 900)])
def test_training_crops_are_distributed_as_torchvision_s(shape):
    image = torch.empty(3, *shape)
    assert_same_distribution(
        lambda random: policies.crop_box(*shape, 0.08, random),
        lambda: transforms.RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]),
    )


def test_erased_boxes_are_distributed_as_torchvision_s():
    image = torch.empty(3, 176, 176)
    assert_same_distribution(
        lambda random: policies.erase_box(176, 176, random),
        lambda: transforms.RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0])[:4],
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_training_crop_is_the_antialiased_crop_of_its_box(seed, decoder):
    stripes = np.asarray(photo(0, seed, (900, 700))) // 2 + np.tile(np.uint8([[0], [100]]), (450, 1))
    content, out, random = encoded(Image.fromarray(stripes), quality=98), np.empty((64, 64, 3), np.uint8), Random(seed)
    policies.Augmentation(1, random_crop=True, flip=True).apply(decoder.Picture(content), 64, Random(seed), out)
    flipped = random.random() < 0.5
    expected = transforms.functional.resized_crop(
        Image.fromarray(stripes), *policies.crop_box(700, 900, 0.08, random), [64, 64]
    )
    assert distance(out[:, ::-1] if flipped else out, expected) < 2


def test_trivial_augment_draws_and_applies_torchvision_s_operations():
    space, random, drawn = transforms.TrivialAugmentWide()._augmentation_space(31), Random(0), set()
    for _ in range(400):
        name, magnitude = policies.draw_operation(random)
        levels, signed = space[name]
        nearest = levels.flatten()[(levels.flatten() - abs(magnitude)).abs().argmin()].item()
        assert abs(nearest - abs(magnitude)) <= (0.5 if name == "Posterize" else 1e-4) and (signed or magnitude >= 0)
        theirs = nearest if name == "Posterize" else magnitude
        expected = autoaugment._apply_op(IMAGE, name, theirs, transforms.InterpolationMode.BILINEAR, None)
        assert np.array_equal(policies.apply_operation(np.asarray(IMAGE), name, magnitude), expected)
        drawn.add(name)
    assert drawn == set(space)
