"""Check what a reader gives, and write it as a cache entry with its statistics and digest."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.batching import Indices
from fedalign.data.columns import encode_column
from fedalign.data.images.resizing import Crop, resize_pixels
from fedalign.data.readers.base import Chunk, Decoded
from fedalign.data.readers.labels import MASK_TYPE, checked_labels, describe_shape
from fedalign.errors import InputError

PIECE_VALUES = 2**20


class MixedDepthsError(InputError):
    """A data set has both 8-bit and 16-bit images, so it must be written with `deep`."""


class MixedSizesError(InputError):
    """A data set began with small images and has others, so it must be written with `enlarge`."""


def write_decoded(
    decoded: Decoded,
    location: str,
    resize: int | None,
    folder: Path,
    *,
    deep: bool = False,
    enlarge: bool = False,
    interpolation: str = "bilinear",
    crop: Crop | None = None,
) -> None:
    """Write `decoded` into `folder` as a cache entry. `location` names the data set in errors.

    `deep` stores 8-bit images like 16-bit ones, and `enlarge` stores even small images at the size `resize`.
    """
    writer = _Writer(decoded, resize, folder, deep, enlarge, interpolation, crop)
    with _progress(decoded.examples) as counted:
        sizes = {"train": writer.write("train", counted(decoded.train))}
        if decoded.test is not None:
            sizes["test"] = writer.write("test", counted(decoded.test))
    for split, size in sizes.items():
        if not size:
            raise InputError(f"{location} holds no {split} examples")
    classes = _classes(decoded, writer, location)
    mean, std = writer.statistics(sizes["train"])
    about = {
        "source": location,
        "classes": classes,
        "sizes": sizes,
        "shape": writer.shape,
        "dtype": writer.dtype,
        "label_shape": writer.label_shape,
        "label_dtype": writer.label_dtype,
        "mean": mean,
        "std": std,
        "digest": writer.digest.hexdigest(),
        "columns": list(decoded.columns),
    }
    for place, values in enumerate(decoded.columns.values()):
        with _written(folder / f"column-{place}") as file:
            file.write(encode_column(*values))
    with _written(folder / "about.json") as file:
        file.write(json.dumps(about).encode())


def _classes(decoded: Decoded, writer: "_Writer", location: str) -> list[str]:
    """The classes' names. Those of masks may be left to `with_targets`, which knows the ignored label."""
    named = list(decoded.classes or [])
    if decoded.task == "regression" and named:
        raise InputError(f'{location} names classes, but data.task = "regression" needs numbers to predict')
    if decoded.task in ("regression", "segmentation"):
        return named
    count = writer.label_shape[0] if decoded.task == "multi-label" else len(named) or 1 + writer.highest_label
    if named and len(named) != count:
        raise InputError(f"{location} names {len(named):,} labels, and gives each example {count:,}")
    if count < 2:
        raise InputError(f"{location} has only one class; a classifier needs at least two")
    return named or [str(label) for label in range(count)]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Iterable[Chunk]], Iterator[Chunk]]]:
    """A bar for sources of image files, which can take minutes."""
    from fedalign.util.progress import Bar

    with Bar("Decoding images, once", total, shown=bool(total)) as bar:

        def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
            for chunk in chunks:
                yield chunk
                bar.advance(len(chunk.images))

        yield counted


class _Writer:
    """Writes the splits of one data set, and checks that all its images have one shape and one dtype."""

    def __init__(
        self,
        decoded: Decoded,
        resize: int | None,
        folder: Path,
        deep: bool,
        enlarge: bool,
        interpolation: str,
        crop: Crop | None,
    ) -> None:
        self._folder, self._resize, self._deep = folder, resize, deep
        # A mask is stored at its image's size, and no batch enlarges it.
        self._enlarge = enlarge or decoded.task == "segmentation"
        self._interpolation, self._crop, self._task = interpolation, crop, decoded.task
        self._depths: set[str] = set()
        self._num_classes = limits.MAX_CLASSES if decoded.classes is None else len(decoded.classes)
        self._room, self._expected, self._seen = limits.disk_room(), decoded.examples, 0
        self._first = ""
        self._sums: Any = 0
        self.shape: tuple[int, ...] = ()
        self.label_shape: tuple[int, ...] = ()
        self.dtype = self.label_dtype = ""
        self.highest_label = 0
        self.digest = hashlib.sha256()

    def write(self, split: str, chunks: Iterable[Chunk]) -> int:
        """Write the images and labels of `split`, and return their number."""
        before, labels_path = self._seen, self._folder / f"{split}-labels"
        with _written(self._folder / f"{split}-images") as images_file, _written(labels_path) as labels_file:
            for chunk in chunks:
                labels = checked_labels(chunk, self._task, self._num_classes)
                for images in self._checked_images(chunk):
                    if split == "train":
                        self._sums += _channel_sums(images)
                    self.digest.update(content := images.tobytes())
                    images_file.write(content)
                labels_file.write(self._fitted_labels(labels, chunk.origin).tobytes())
        with labels_path.open("rb") as file:
            hashlib.file_digest(file, lambda: self.digest)
        self.digest.update(repr((self.shape, self.dtype)).encode())
        return self._seen - before

    def _fitted_labels(self, labels: NDArray[Any], origin: str) -> NDArray[Any]:
        """`labels`, with masks at the size of the stored images."""
        if self._task == "segmentation" and labels.shape[1:] != self.shape[:2] and len(labels):
            size = self.shape[0], self.shape[1]
            labels = np.array(
                [resize_pixels(mask[..., None], size, "nearest")[..., 0] for mask in labels], labels.dtype
            )
        if self.label_dtype and labels.shape[1:] != self.label_shape and len(labels):
            raise InputError(f"{origin} has {labels.shape[1]:,} labels, but {self._first} has {self.label_shape[0]:,}")
        self.label_shape, self.label_dtype = labels.shape[1:], labels.dtype.str
        self.highest_label = max(self.highest_label, int(labels.max(initial=0)))
        return labels

    def statistics(self, images: int) -> tuple[list[float], list[float]]:
        return _moments(self._sums, images * self.shape[0] * self.shape[1], self.dtype)

    def _stored_dtype(self, chunk: Chunk) -> np.dtype[Any]:
        """16-bit images are stored as float32 on the [0, 1] scale, which loses nothing."""
        dtype = chunk.images.dtype
        self._depths.add(dtype.name)
        if not self._deep and self._depths >= {"uint8", "uint16"}:
            raise MixedDepthsError(f"{chunk.origin} differs in depth from {self._first}")
        if "float32" in self._depths and len(self._depths) > 1:
            raise InputError(f"{chunk.origin} is {dtype}, but {self._first} is {min(self._depths - {dtype.name})}")
        return dtype if dtype == np.uint8 and not self._deep else np.dtype(np.float32)

    def _checked_images(self, chunk: Chunk) -> Iterator[NDArray[Any]]:
        (count, height, width, channels), dtype = chunk.images.shape, self._stored_dtype(chunk)
        resize = None if limits.stays_small(height, width, self._resize) and not self._enlarge else self._resize
        shape = (resize or height, resize or width, channels)
        limits.check_shape(*(shape if height * width else (height, width, channels)), chunk.origin)
        if not self._first:
            self._first, self.shape, self.dtype = chunk.origin, shape, dtype.name
        if shape[:2] != self.shape[:2] and self._resize:
            raise MixedSizesError(f"{chunk.origin} differs in size from {self._first}")
        if shape != self.shape:
            hint = "; set data.resize" if shape[:2] != self.shape[:2] else ""
            raise InputError(
                f"{chunk.origin} is {describe_shape(shape)}, but {self._first} is {describe_shape(self.shape)}{hint}"
            )
        self._seen += count
        mask = MASK_TYPE.itemsize if self._task == "segmentation" else 0
        size = max(self._seen, self._expected) * shape[0] * shape[1] * (channels * dtype.itemsize + mask)
        limits.check_disk(size, self._room, f"the data set of {chunk.origin}")
        step = max(1, PIECE_VALUES // math.prod(shape))
        for start in range(0, count, step):
            images = chunk.images[start : start + step]
            if images.dtype != np.uint8 and not np.isfinite(images).all():
                raise InputError(f"{chunk.origin} holds values that are not finite")
            if resize:
                images = np.stack([resize_pixels(one, shape[:2], self._interpolation, self._crop) for one in images])
            yield images if images.dtype == dtype else images / np.float32(np.iinfo(images.dtype).max)


def channel_moments(images: NDArray[Any], rows: Indices) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation over those `rows` of the (N, H, W, C) `images`. Bytes count from 0 to 1."""
    rows, step = np.sort(rows), max(1, PIECE_VALUES // math.prod(images.shape[1:]))
    sums: Any = sum(_channel_sums(images[rows[start : start + step]]) for start in range(0, len(rows), step))
    return _moments(sums, len(rows) * images.shape[1] * images.shape[2], images.dtype.name)


def _moments(sums: NDArray[Any], count: int, dtype: str) -> tuple[list[float], list[float]]:
    """For bytes the sums are exact integers, so no order of the rows changes the result."""
    (totals, squares), white = sums.tolist(), 255 if dtype == "uint8" else 1
    spreads = [square * count - total**2 for total, square in zip(totals, squares, strict=True)]
    std = [math.sqrt(spread) / (count * white) if spread > 0 else 1.0 for spread in spreads]
    return [total / (count * white) for total in totals], std


def _channel_sums(images: NDArray[Any]) -> NDArray[Any]:
    planes = np.moveaxis(images, -1, 0).astype(np.int64 if images.dtype == np.uint8 else np.float64, order="C")
    planes = planes.reshape(len(planes), -1)
    return np.stack([planes.sum(1), np.square(planes).sum(1)])


@contextmanager
def _written(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
