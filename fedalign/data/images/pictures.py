"""Decode image files to one size and number of channels."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedalign.data import limits
from fedalign.data.images.depth import deep_pixels, fitted, resized
from fedalign.data.readers.base import Chunk, Wanted, in_chunks
from fedalign.data.readers.tree import reading
from fedalign.errors import InputError

# Pillow would hand some other formats (EPS) to an outside interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height

Encoded = tuple[bytes, Any, str]  # a file's content, its label and its name
log = logging.getLogger(__name__)


def choose_shape(training: Iterable[Encoded], wanted: Wanted) -> tuple[int, int, int]:
    """The published shape, else the commonest size, in colour unless all images are grey. `resize` sets the size."""
    sizes: Counter[tuple[int, int]] = Counter()
    if wanted.shape:
        height, width, channels = wanted.shape
    else:
        channels = 1
        for content, _, origin in training:
            with _opened(content, origin) as image:
                turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
                sizes[image.size if turned else (image.height, image.width)] += 1
                channels = max(channels, count_channels(image))
        height, width = max(sizes, key=sizes.__getitem__, default=(1, 1))
    if len(sizes) < 2 and limits.stays_small(height, width, wanted.resize):
        return height, width, channels
    return wanted.resize or height, wanted.resize or width, channels


def decode(files: Iterable[Encoded], shape: tuple[int, int, int], wanted: Wanted) -> Iterator[Chunk]:
    height, width, channels = shape
    odd_sizes = []

    def examples() -> Iterator[tuple[NDArray[Any], Any, str]]:
        for content, label, origin in files:
            limits.check_shape(*shape, origin)
            with _opened(content, origin) as opened:
                if (deep := deep_pixels(opened, content)) is not None:
                    size, pixels = deep.shape[1::-1], fitted(deep, shape, wanted.interpolation)
                else:
                    image = with_channels(_upright(opened), channels)
                    size = image.size
                    pixels = resized(image, width, height, wanted.interpolation).reshape(shape)
            if size != (width, height):
                odd_sizes.append(origin)
            yield pixels, label, origin

    yield from in_chunks(examples())
    if odd_sizes and (height, width) != (wanted.resize, wanted.resize):
        log.warning(
            "Resized %d image(s) of other sizes to %d×%d, such as %s; data.resize chooses the size",
            *(len(odd_sizes), height, width, odd_sizes[0]),
        )


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) if "exif" in image.info else image


def count_channels(image: Image.Image) -> int:
    return 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """An 8-bit image as grey or RGB. Transparency is dropped, as torchvision drops it."""
    if image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("L" if channels == 1 else "RGB")


def resize_arrays(images: NDArray[Any], side: int, interpolation: str = "bilinear") -> NDArray[Any]:
    """Resize (N, H, W, C) arrays exactly as their image files would be."""
    result = np.empty((len(images), side, side, images.shape[3]), images.dtype)
    for index, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[index, :, :, channel])
        result[index, :, :, channel] = resized(plane, side, side, interpolation)
    return result


@contextmanager
def _opened(content: bytes, origin: str) -> Iterator[Image.Image]:
    too_large = f"{origin} is over the limit of {limits.MAX_FILE_PIXELS:,} pixels"
    with reading(origin), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"{origin} is damaged, or not an image in one of {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError:
            raise InputError(too_large) from None
        if image.height * image.width > limits.MAX_FILE_PIXELS:
            raise InputError(too_large)
        yield image
