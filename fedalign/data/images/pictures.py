"""Decode image files to upright, opaque pixels at their full depth."""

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
from fedalign.data.images.resizing import Size, resize_pixels
from fedalign.data.readers.base import Chunk, Wanted, in_chunks
from fedalign.data.readers.tree import reading
from fedalign.errors import InputError

# Pillow would hand some other formats (EPS) to an outside interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_DEEP_WHITE = 65_535
_LUMA = (0.299, 0.587, 0.114)
_PREMULTIPLIED = (1,)  # TIFF's ExtraSamples, for colours that are multiplied by their alpha already

Encoded = tuple[bytes, Any, str]  # a file's content, its label and its name
log = logging.getLogger(__name__)


def choose_shape(training: Iterable[Encoded], wanted: Wanted) -> tuple[int, int, int]:
    """The published shape, else the commonest size, in colour unless all images are grey."""
    if wanted.shape:
        return wanted.shape
    sizes: Counter[Size] = Counter()
    channels = 1
    for content, _, origin in training:
        with opened(content, origin) as image:
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes[image.size if turned else (image.height, image.width)] += 1
            channels = max(channels, count_channels(image))
    return *max(sizes, key=sizes.__getitem__, default=(1, 1)), channels


def decode(files: Iterable[Encoded], shape: tuple[int, int, int], wanted: Wanted) -> Iterator[Chunk]:
    """The images in `files`, in that `shape`. Under `data.resize` each keeps its size, and the cache resizes it."""
    height, width, channels = shape
    odd_sizes = []

    def examples() -> Iterator[tuple[NDArray[Any], Any, str]]:
        for content, label, origin in files:
            limits.check_shape(wanted.resize or height, wanted.resize or width, channels, origin)
            with opened(content, origin) as image:
                pixels = pixels_of(image, content, channels)
            if not wanted.resize and pixels.shape != shape:
                odd_sizes.append(origin)
                pixels = resize_pixels(pixels, (height, width), wanted.interpolation)
            yield pixels, label, origin

    yield from in_chunks(examples())
    if odd_sizes:
        log.warning(
            "Resized %d image(s) of other sizes to %d×%d, such as %s; data.resize chooses the size",
            *(len(odd_sizes), height, width, odd_sizes[0]),
        )


@contextmanager
def opened(content: bytes, origin: str) -> Iterator[Image.Image]:
    """The image whose file holds `content`. Any failure to decode it names `origin`."""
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


def pixels_of(image: Image.Image, content: bytes | None, channels: int) -> NDArray[Any]:
    """`image` as an upright array of (H, W, `channels`), grey or RGB. `content` is as in `deep_pixels`."""
    if (deep := deep_pixels(image, content)) is None:
        upright = ImageOps.exif_transpose(image) if "exif" in image.info else image
        return np.atleast_3d(np.asarray(with_channels(upright, channels)))
    if deep.shape[2] > channels:
        return (deep @ _LUMA).round().astype(deep.dtype)[..., None]
    return deep.repeat(channels // deep.shape[2], 2)


def count_channels(image: Image.Image) -> int:
    """1 for a grey image, else 3."""
    return 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """An 8-bit image as opaque grey or RGB."""
    if image.has_transparency_data:
        layers = np.asarray(image.convert("RGBA"))
        image = Image.fromarray(_composited(layers[..., :3], layers[..., 3:]))
    return image.convert("L" if channels == 1 else "RGB")


def deep_pixels(image: Image.Image, content: bytes | None = None) -> NDArray[Any] | None:
    """The full values of an image deeper than 8 bits, which Pillow's conversions would clip. None for any other.

    The array is upright, opaque and (H, W, 1 or 3). Colour needs `content`, the file's bytes. 16-bit values are
    uint16. Signed, 32-bit and floating values have no fixed range, and are float32.
    """
    if image.mode.startswith(("I", "F")):
        has_range = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        upright = image if content is None else ImageOps.exif_transpose(image)
        grey = np.atleast_3d(np.asarray(upright).astype(np.uint16 if has_range else np.float32))
        if has_range and "transparency" in image.info:
            return _composited(grey, np.where(grey == image.info["transparency"], 0, _DEEP_WHITE))
        return grey
    if content is None or (layers := _deep_layers(image, content)) is None:
        return None
    pixels = layers[..., : 3 if layers.shape[2] > 2 else 1]
    if image.has_transparency_data and layers.shape[2] > pixels.shape[2]:
        is_premultiplied = getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples) == _PREMULTIPLIED
        pixels = _composited(pixels, layers[..., -1:], is_premultiplied=is_premultiplied)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])


def _composited(colours: NDArray[Any], alpha: NDArray[Any], *, is_premultiplied: bool = False) -> NDArray[Any]:
    """`colours` laid on white, or on black if they are a white drawing that would vanish."""
    white = np.iinfo(colours.dtype).max
    opacity = alpha.astype(np.float32) / white
    on_black = colours if is_premultiplied else colours * opacity
    on_white = (on_black + white * (1 - opacity)).round().clip(max=white)
    return (on_black.round() if on_white.min() == white and alpha.any() else on_white).astype(colours.dtype)


def _deep_layers(image: Any, content: bytes) -> NDArray[Any] | None:
    """The 16-bit channels, any alpha among them, of a file that Pillow opens as 8-bit colour."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF", "PPM"):
        return None
    tile = image.tile[0]
    if image.format == "PPM":
        if tile.codec_name != "ppm" or (largest := tile.args[-1]) < 256:
            return None
        values = np.frombuffer(content, ">u2", image.height * image.width * 3, tile.offset)
        return (values.reshape(image.height, image.width, 3) * (_DEEP_WHITE / largest)).round().astype(np.uint16)
    is_tiff = image.format == "TIFF"
    if not (16 in image.tag_v2[ExifTags.Base.BitsPerSample] if is_tiff else ";16" in tile.args):
        return None
    import imagecodecs

    if not is_tiff:
        return imagecodecs.png_decode(content)
    layers = imagecodecs.tiff_decode(content, 0)
    return np.moveaxis(layers, 0, -1) if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 else layers
