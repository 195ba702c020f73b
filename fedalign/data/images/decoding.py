"""Check what a reader gives, and write it as a cache entry with its statistics and digest."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.batching import Indices
from fedalign.data.columns import encode_column
from fedalign.data.images.resizing import Crop, resize_pixels
from fedalign.data.readers.base import Chunk, Decoded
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
        labels = {"train": writer.write("train", counted(decoded.train))}
        if decoded.test is not None:
            labels["test"] = writer.write("test", counted(decoded.test))
    for split, found in labels.items():
        if not len(found):
            raise InputError(f"{location} holds no {split} examples")
    classes = _classes(decoded, labels.values(), location)
    mean, std = writer.statistics(len(labels["train"]))
    about = {
        "source": location,
        "classes": classes,
        "sizes": {split: len(found) for split, found in labels.items()},
        "shape": writer.shape,
        "dtype": writer.dtype,
        "mean": mean,
        "std": std,
        "digest": writer.digest.hexdigest(),
        "columns": list(decoded.columns),
    }
    for place, values in enumerate(decoded.columns.values()):
        _write(folder / f"column-{place}", [encode_column(*values)])
    _write(folder / "about.json", [json.dumps(about).encode()])


def _classes(decoded: Decoded, labels: Iterable[Indices], location: str) -> list[str]:
    if decoded.is_regression:
        if decoded.classes:
            raise InputError(f'{location} names classes, but data.task = "regression" needs numbers to predict')
        return []
    classes = decoded.classes or [str(label) for label in range(1 + max(found.max() for found in labels))]
    if len(classes) < 2:
        raise InputError(f"{location} has only one class; a classifier needs at least two")
    return list(classes)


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
        self._folder, self._resize, self._deep, self._enlarge = folder, resize, deep, enlarge
        self._interpolation, self._crop, self._is_regression = interpolation, crop, decoded.is_regression
        self._depths: set[str] = set()
        self._num_classes = limits.MAX_CLASSES if decoded.classes is None else len(decoded.classes)
        self._room, self._expected, self._seen = limits.disk_room(), decoded.examples, 0
        self._first = ""
        self._sums: Any = 0
        self.shape: tuple[int, ...] = ()
        self.dtype = ""
        self.digest = hashlib.sha256()

    def write(self, split: str, chunks: Iterable[Chunk]) -> Indices:
        found = [np.empty(0, np.int64)]

        def pieces() -> Iterator[bytes]:
            for chunk in chunks:
                found.append(_checked_labels(chunk, None if self._is_regression else self._num_classes))
                for images in self._checked_images(chunk):
                    if split == "train":
                        self._sums += _channel_sums(images)
                    self.digest.update(content := images.tobytes())
                    yield content

        _write(self._folder / f"{split}-images", pieces())
        labels = np.concatenate(found)
        _write(
            self._folder / f"{split}-labels",
            [content := labels.astype("<f8" if self._is_regression else "<i8").tobytes()],
        )
        self.digest.update(content + repr((self.shape, self.dtype)).encode())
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
                f"{chunk.origin} is {_describe(shape)}, but {self._first} is {_describe(self.shape)}{hint}"
            )
        self._seen += count
        size = max(self._seen, self._expected) * math.prod(shape) * dtype.itemsize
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


def _checked_labels(chunk: Chunk, num_classes: int | None) -> NDArray[Any]:
    """The labels of `chunk`: classes, or with no `num_classes` numbers to predict."""
    labels = chunk.labels
    if labels.shape != (len(chunk.images),):
        raise InputError(f"{chunk.origin} has {len(chunk.images):,} images but {_describe(labels.shape) or 1} labels")
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{chunk.origin}: labels should be whole numbers, not {labels.dtype}")
    if num_classes is None:
        if not (finite := np.isfinite(labels)).all():
            raise InputError(f"{chunk.origin}: the label at index {finite.argmin()} is {labels[finite.argmin()]}")
        return labels.astype(np.float64)
    valid = (labels >= 0) & (labels < np.int64(num_classes)) & (labels == np.floor(labels))
    if not valid.all():
        label = labels[~valid][0]
        hint = '; to predict a number, set data.task = "regression"' if label > np.floor(label) else ""
        raise InputError(f"{chunk.origin}: label {label} is not a whole number from 0 to {num_classes - 1}{hint}")
    return labels.astype(np.int64)


def _channel_sums(images: NDArray[Any]) -> NDArray[Any]:
    planes = np.moveaxis(images, -1, 0).astype(np.int64 if images.dtype == np.uint8 else np.float64, order="C")
    planes = planes.reshape(len(planes), -1)
    return np.stack([planes.sum(1), np.square(planes).sum(1)])


def _describe(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
