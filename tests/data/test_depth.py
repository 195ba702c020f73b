import io
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fedalign.errors import InputError
from tests.data.layouts import contents, load, png, write

COLOUR = np.random.default_rng(0).integers(50, 251, (4, 5, 7, 3)).astype(np.uint16)
COLOUR[0, 0, 0] = 1023
GREY = COLOUR[..., :1]
OPAQUE = np.full((5, 7, 1), 65_535, np.uint16)


def folder(root, files, suffix):
    for split in ("train", "test"):
        for index, content in enumerate(files):
            write(root / split / "ab"[index * 2 // len(files)] / f"{index}.{suffix}", bytes(content))
    return root


def tiff(pixels, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, pixels.squeeze(), **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("pixels", "encode", "suffix", "white"),
    [
        (GREY, tiff, "tif", 65_535),
        (GREY, lambda image: tiff(image, byteorder=">"), "tif", 65_535),
        (GREY, png, "png", 65_535),
        (GREY, lambda image: b"P5 7 5 65535\n" + image.astype(">u2").tobytes(), "pgm", 65_535),
        (COLOUR, imagecodecs.png_encode, "png", 65_535),
        (COLOUR, lambda image: imagecodecs.png_encode(np.dstack([image, OPAQUE])), "png", 65_535),
        (COLOUR, lambda image: tiff(image, photometric="rgb", compression="lzw"), "tif", 65_535),
        (
            COLOUR,
            lambda image: tiff(image.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
            "tif",
            65_535,
        ),
        (COLOUR, lambda image: b"P6 7 5 65535\n" + image.astype(">u2").tobytes(), "ppm", 65_535),
        (GREY.astype(np.int16) - 100, tiff, "tif", 1),
        (GREY.astype(np.int32) * 1000, tiff, "tif", 1),
        (GREY.astype(np.float32) / 8, tiff, "tif", 1),
    ],
)
def test_every_value_of_a_deep_image_is_kept(tmp_path, pixels, encode, suffix, white):
    data = load("folder", folder(tmp_path, list(map(encode, pixels)), suffix))
    np.testing.assert_allclose(contents(data, "test")[0], pixels / white, rtol=1e-6)
    inputs, _ = next(data.batches("train", 4))
    assert (inputs.mean().item(), inputs.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_depths_sizes_and_channels_share_one_scale(tmp_path, order):
    files = [png(np.full((8, 8, 3), 51, np.uint8))] * 3 + [png(np.full((3, 20, 1), 51 * 257, np.uint16))]
    images, _ = contents(load("folder", folder(tmp_path, files[::order], "png")), "train")
    np.testing.assert_allclose(images, np.full((4, 8, 8, 3), 0.2), rtol=1e-6)


def test_pixels_of_unknown_range_do_not_mix_with_others(tmp_path):
    with pytest.raises(InputError, match=r"1\.tif is float32, but .*0\.tif is uint16"):
        load("folder", folder(tmp_path, [tiff(GREY[0]), tiff(np.float32(GREY[1]))], "tif"))


def test_a_deep_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    folder(tmp_path, list(map(png, GREY)), "png")
    Image.fromarray(np.rot90(GREY[0, ..., 0])).save(tmp_path / "train/a/0.png", exif=exif)
    np.testing.assert_allclose(contents(load("folder", tmp_path), "train")[0], GREY / 65_535, rtol=1e-6)


def test_a_factory_keeps_depth_too(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scans", type(sys)("scans"))
    part = [(Image.fromarray(image[..., 0]), index % 2) for index, image in enumerate(GREY)]
    sys.modules["scans"].make = lambda: (part, part)
    np.testing.assert_allclose(contents(load("scans:make", tmp_path), "train")[0], GREY / 65_535, rtol=1e-6)
