"""Prepare new images or arrays as a run prepared those that it trained on."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.batching import Examples, Images
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.description import StoredImages
from fedalign.data.images.folders import IMAGE_SUFFIX
from fedalign.data.images.pictures import opened, pixels_of
from fedalign.data.images.preprocessing import batcher_for
from fedalign.data.images.resizing import Crop, resize_pixels
from fedalign.data.readers.arrays import as_images
from fedalign.data.readers.base import in_chunks
from fedalign.data.readers.tree import Node, on_disk, reading
from fedalign.errors import InputError

_LARGEST_SIDE = 2048
Pixels = Iterable[tuple[NDArray[Any], str]]
"""Images of (height, width, channels) as the run would have stored them, each with its name."""


class ImagePreparer:
    """Prepares images for a model whose training images `trained_on` describes.

    `has_scale` says that, if those were stored as floats, they went from 0 to 1. With `any_size`, images keep
    their own size unless the run resized its own, since a model that segments tiles should see a whole image at their
    scale.
    """

    def __init__(self, trained_on: StoredImages, *, has_scale: bool, any_size: bool = False) -> None:
        self._trained_on, self._has_scale = trained_on, has_scale
        self._settings = DataSettings(**trained_on.settings)
        self._keeps_size = any_size and not self._settings.resize

    def files(self, files: Iterable[Node]) -> Pixels:
        for file in files:
            content = file.read()
            with opened(content, file.path) as image:
                yield self._picture(image, content, file.path), file.path

    def pictures(self, images: Iterable[Image.Image]) -> Pixels:
        for place, image in enumerate(images):
            yield self._picture(image, None, f"image {place}"), f"image {place}"

    def arrays(self, array: NDArray[Any], origin: str, *, channels_first: bool = False) -> Pixels:
        """`array` has one of the layouts of an .npz file."""
        channels, *sides = self._trained_on.shape
        images = as_images(array, origin, channels_first=channels_first)
        fits = list(images.shape[1:3]) == sides or self._settings.resize or self._keeps_size
        if images.shape[3] != channels or not fits:
            wanted = "×".join(map(str, [*sides, channels]))
            raise InputError(f"{origin} has shape {array.shape}, and the model takes any number of {wanted} images")
        if not self._trained_on.are_bytes and images.dtype == np.uint8:
            raise InputError(f"{origin} holds bytes, and the model trained on floats; give floats on the same scale")
        for place, image in enumerate(images):
            if not np.isfinite(image).all():
                raise InputError(f"{origin} holds values that are not finite")
            if self._trained_on.are_bytes and (image.dtype.kind not in "iu" or (image != image.astype(np.uint8)).any()):
                raise InputError(f"{origin} should hold whole numbers from 0 to 255, as the training images did")
            stored = image.astype(np.uint8 if self._trained_on.are_bytes else np.float32, copy=False)
            yield self._resized(stored), f"{origin}, index {place}"

    def batches(self, images: Pixels, batch_size: int) -> Iterator[Tensor]:
        """The model's inputs for `images`, which come from `files`, `pictures` or `arrays`."""
        for chunk in in_chunks((pixels, 0, name) for pixels, name in images):
            if self._keeps_size and chunk.images[0, ..., 0].size > _LARGEST_SIDE**2:
                raise InputError(
                    f"{chunk.origin} has over {_LARGEST_SIDE:,}×{_LARGEST_SIDE:,} pixels; cut it into tiles"
                )
            stored = Stored(StoredSplit(chunk.images, chunk.labels), None, [], [], [], "")
            examples = Examples(Images(chunk.images), np.arange(len(chunk.labels)), chunk.labels)
            yield from (
                inputs for inputs, _ in batcher_for(stored, self._settings).in_order(examples, batch_size, None)
            )

    def _resized(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """`pixels` at the model's size, unless they are as small as the stored images, which the batcher enlarges."""
        stored, side = self._trained_on.shape[1:], self._settings.resize
        wanted = (side, side) if side else stored
        if self._keeps_size or pixels.shape[:2] == stored != wanted:
            return pixels
        return resize_pixels(pixels, wanted, self._settings.interpolation or "bilinear", Crop.of(self._settings))

    def _picture(self, image: Image.Image, content: bytes | None, name: str) -> NDArray[Any]:
        if (channels := self._trained_on.shape[0]) not in (1, 3):
            raise InputError(f"{name} is an image, and the model trained on arrays of {channels} channels")
        pixels = self._resized(pixels_of(image, content, channels))
        if self._trained_on.are_bytes and pixels.dtype != np.uint8:
            raise InputError(f"{name} is deeper than 8 bits, and the model trained on 8-bit images")
        if self._trained_on.are_bytes or pixels.dtype == np.float32:
            return pixels
        if not self._has_scale:
            raise InputError(f"{name} is an image, and the model trained on floats; give an array on the same scale")
        return pixels / np.float32(np.iinfo(pixels.dtype).max)


def image_files(path: Path) -> list[Node]:
    """The file at `path`, or the images at any depth under it."""
    root = on_disk(path)
    files = [file for file in root.walk() if IMAGE_SUFFIX.search(file.name)] if root.is_folder else [root]
    if not files:
        raise InputError(f"{path} holds no images")
    return files


def file_size(path: Path) -> tuple[int, int]:
    """The width and height of the image at `path`, as it is read."""
    content = on_disk(path).read()
    with opened(content, str(path)) as image:
        pixels = pixels_of(image, content, 1)
    return pixels.shape[1], pixels.shape[0]


def read_array(path: Path) -> NDArray[Any]:
    """The array in an .npy file, or the only one in an .npz file."""
    with reading(path):
        content = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            if len(content.files) != 1:
                raise InputError(f"{path} should hold one array, the inputs, and has {', '.join(content.files)}")
            limits.check_memory(content.zip.infolist()[0].file_size, path)
            return content[content.files[0]]
