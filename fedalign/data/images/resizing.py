"""Bring an image to a model's size: whole, or with the centre crop of a pretrained model's evaluation transform."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import DataSettings
from fedalign.data.limits import MAX_FILE_PIXELS
from fedalign.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

Size = tuple[int, int]
"""A height and a width."""
Axis = tuple[int, slice]
"""The length that an axis is resized to, and the part of it that is kept."""


@dataclass(frozen=True)
class Crop:
    """The settings `data.centre_crop`, `data.keep_aspect` and `data.crop_rounding`."""

    centre_crop: float
    keep_aspect: bool
    crop_rounding: str

    @classmethod
    def of(cls, settings: DataSettings) -> "Crop | None":
        """The crop that `settings` ask for, or None if they keep the whole image."""
        if settings.centre_crop in (None, 1) and not settings.keep_aspect:
            return None
        if settings.resize is None:
            raise InputError("data.centre_crop and data.keep_aspect need data.resize, the side of the crop")
        return cls(settings.centre_crop or 1.0, bool(settings.keep_aspect), settings.crop_rounding or "even")


def resized_axes(size: Size, wanted: Size, crop: Crop | None) -> list[Axis]:
    """How the rows and the columns of an image of `size` are brought to the size `wanted`."""
    if crop is None:
        return [(side, slice(side)) for side in wanted]
    side = wanted[0]
    shorter = int(side / crop.centre_crop)
    lengths = [int(shorter * length / min(size)) if crop.keep_aspect else shorter for length in size]
    if lengths[0] * lengths[1] > MAX_FILE_PIXELS:
        raise InputError(f"an image of {size[0]}×{size[1]} is too narrow to crop; set data.keep_aspect = false")
    starts = [
        (length - side) // 2 if crop.crop_rounding == "down" else round((length - side) / 2) for length in lengths
    ]
    return [(length, slice(start, start + side)) for length, start in zip(lengths, starts, strict=True)]


def resize_pixels(pixels: NDArray[Any], wanted: Size, interpolation: str, crop: Crop | None = None) -> NDArray[Any]:
    """(H, W, C) `pixels` at the size `wanted` and in their own dtype, by Pillow's filter of that name."""
    from PIL import Image

    if crop is None and pixels.shape[:2] == wanted:
        return pixels
    (height, rows), (width, columns) = resized_axes(pixels.shape[:2], wanted, crop)
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return _resized(Image.fromarray(pixels), (height, width), interpolation)[rows, columns]
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), -1, 0)
    values = np.dstack(
        [_resized(Image.fromarray(one), (height, width), interpolation)[rows, columns] for one in planes]
    )
    # Sharper filters overshoot.
    return values.round().clip(0, 65_535).astype(np.uint16) if pixels.dtype == np.uint16 else values


def filter_matrix(length: int, axis: Axis, interpolation: str) -> NDArray[np.float32]:
    """The matrix that resizes and crops a line of `length` pixels as `resize_pixels` does."""
    from PIL import Image

    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    return _resized(identity, (length, axis[0]), interpolation)[:, axis[1]].copy()


def _resized(image: "Image.Image", size: Size, interpolation: str) -> NDArray[Any]:
    from PIL import Image

    return np.asarray(image.resize(size[::-1], Image.Resampling[interpolation.upper()]))
