"""The full values of images deeper than 8 bits, which Pillow's conversions would clip or cut short."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

WHITE = 65_535
_LUMA = (0.299, 0.587, 0.114)


def deep_pixels(image: Image.Image, content: bytes | None = None) -> NDArray[Any] | None:
    """An upright (H, W, 1 or 3) array, or None for an 8-bit image. Colour needs `content`, the file's bytes.

    16-bit values are uint16. Signed, 32-bit and floating ones have no fixed range, and are float32.
    """
    if image.mode.startswith(("I", "F")):
        has_range = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        upright = image if content is None else ImageOps.exif_transpose(image)
        return np.atleast_3d(np.asarray(upright).astype(np.uint16 if has_range else np.float32))
    if content is None or (pixels := _deep_colour(image, content)) is None:
        return None
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0)[: 3 if pixels.shape[2] > 2 else 1]]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])


def fitted(pixels: NDArray[Any], shape: tuple[int, int, int], interpolation: str = "bilinear") -> NDArray[Any]:
    """Deep `pixels` with the size and channels of `shape`, in their own dtype."""
    height, width, channels = shape
    values = (pixels @ _LUMA)[..., None] if pixels.shape[2] > channels else pixels
    planes = [Image.fromarray(plane) for plane in np.moveaxis(values, -1, 0).astype(np.float32)]
    values = np.dstack([resized(plane, width, height, interpolation) for plane in planes])
    # Sharper filters overshoot.
    values = values.round().clip(0, WHITE) if pixels.dtype == np.uint16 else values
    return np.broadcast_to(values, shape).astype(pixels.dtype)


def resized(image: Image.Image, width: int, height: int, interpolation: str) -> NDArray[Any]:
    """The pixels of `image` at another size, by Pillow's filter of that name."""
    return np.asarray(image.resize((width, height), Image.Resampling[interpolation.upper()]))


def _deep_colour(image: Any, content: bytes) -> NDArray[Any] | None:
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF", "PPM"):
        return None
    tile = image.tile[0]
    if image.format == "PPM":
        if tile.codec_name != "ppm" or (largest := tile.args[-1]) < 256:
            return None
        values = np.frombuffer(content, ">u2", image.height * image.width * 3, tile.offset)
        return (values.reshape(image.height, image.width, 3) * (WHITE / largest)).round().astype(np.uint16)
    is_tiff = image.format == "TIFF"
    if not (16 in image.tag_v2[ExifTags.Base.BitsPerSample] if is_tiff else ";16" in tile.args):
        return None
    import imagecodecs

    pixels = imagecodecs.tiff_decode(content, 0) if is_tiff else imagecodecs.png_decode(content)
    return (
        np.moveaxis(pixels, 0, -1) if is_tiff and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 else pixels
    )
