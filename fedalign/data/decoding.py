"""Check what a reader gives, and write it as a cache entry with its statistics and digest."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import MAX_IMAGE_SIDE
from fedalign.data.readers.base import Chunk, Source
from fedalign.data.sampling import Indices
from fedalign.errors import InputError

MAX_CLASSES = 100_000
MAX_DECODED_BYTES = 64 * 2**30
PIECE_VALUES = 2**20


def write_decoded(source: Source, resize: int | None, folder: Path) -> str:
    """Fill `folder`, and return the digest of the images and labels."""
    decoded = source.read()
    writer = _Writer(folder, resize, MAX_CLASSES if decoded.classes is None else len(decoded.classes))
    labels = {"train": writer.write("train", decoded.train), "test": writer.write("test", decoded.test)}
    for split, found in labels.items():
        if not len(found):
            raise InputError(f"{source.location} holds no {split} examples")
    classes = decoded.classes or [str(label) for label in range(1 + max(found.max() for found in labels.values()))]
    if len(classes) < 2:
        raise InputError(f"{source.location} has only one class; a classifier needs at least two")
    mean, std = writer.statistics(len(labels["train"]))
    about = {
        "source": source.location,
        "classes": list(classes),
        "sizes": {split: len(found) for split, found in labels.items()},
        "shape": writer.shape,
        "dtype": writer.dtype,
        "mean": mean,
        "std": std,
        "digest": writer.digest.hexdigest(),
    }
    _write(folder / "about.json", [json.dumps(about).encode()])
    return writer.digest.hexdigest()


class _Writer:
    def __init__(self, folder: Path, resize: int | None, num_classes: int) -> None:
        self._folder, self._resize, self._num_classes = folder, resize, num_classes
        self._room = min(MAX_DECODED_BYTES, shutil.disk_usage(folder).free)
        self._first = ""
        self._sums: Any = 0
        self.shape: tuple[int, ...] = ()
        self.dtype = ""
        self.digest = hashlib.sha256()

    def write(self, split: str, chunks: Iterable[Chunk]) -> Indices:
        found = [np.empty(0, np.int64)]

        def pieces() -> Iterator[bytes]:
            for chunk in chunks:
                found.append(_checked_labels(chunk, self._num_classes))
                for images in self._checked_images(chunk):
                    if split == "train":
                        self._sums += _channel_sums(images)
                    self.digest.update(content := images.tobytes())
                    yield content

        _write(self._folder / f"{split}-images", pieces())
        labels = np.concatenate(found)
        _write(self._folder / f"{split}-labels", [content := labels.astype("<i8").tobytes()])
        self.digest.update(content + repr((self.shape, self.dtype)).encode())
        return labels

    def statistics(self, images: int) -> tuple[list[float], list[float]]:
        """Channel means and deviations of the training images. For bytes the sums are exact integers."""
        count, white = images * self.shape[0] * self.shape[1], 255 if self.dtype == "uint8" else 1
        totals, squares = self._sums.tolist()
        spreads = [square * count - total**2 for total, square in zip(totals, squares, strict=True)]
        std = [math.sqrt(spread) / (count * white) if spread > 0 else 1.0 for spread in spreads]
        return [total / (count * white) for total in totals], std

    def _checked_images(self, chunk: Chunk) -> Iterator[NDArray[Any]]:
        count, height, width, channels = chunk.images.shape
        shape = (self._resize or height, self._resize or width, channels)
        if not height * width * channels:
            raise InputError(f"{chunk.origin}: its images are empty ({height}×{width}×{channels})")
        if max(shape) > MAX_IMAGE_SIDE:
            raise InputError(
                f"{chunk.origin}: {_describe(shape)} is over the limit of {MAX_IMAGE_SIDE:,} a side; set data.resize"
            )
        if not self._first:
            self._first, self.shape, self.dtype = chunk.origin, shape, chunk.images.dtype.name
        if (shape, chunk.images.dtype.name) != (self.shape, self.dtype):
            raise InputError(
                f"{chunk.origin} is {_describe(shape)} {chunk.images.dtype}, but {self._first} is "
                f"{_describe(self.shape)} {self.dtype}" + ("; set data.resize" if shape[:2] != self.shape[:2] else "")
            )
        self._room -= count * math.prod(shape) * chunk.images.itemsize
        if self._room < 0:
            raise too_large(chunk.origin, self._folder)
        step = max(1, PIECE_VALUES // math.prod(shape))
        for start in range(0, count, step):
            images = chunk.images[start : start + step]
            if images.dtype != np.uint8 and not np.isfinite(images).all():
                raise InputError(f"{chunk.origin} holds values that are not finite")
            if shape[:2] != (height, width):
                from fedalign.data.readers.pictures import resize_arrays

                images = resize_arrays(images, shape[0])
            yield images


def too_large(origin: str, folder: Path) -> InputError:
    return InputError(
        f"{origin}: the decoded images would pass the limit of {MAX_DECODED_BYTES // 2**30} GiB, or the free space "
        f"in {folder}; set a smaller data.resize, or point FEDALIGN_CACHE at a larger disk"
    )


def _checked_labels(chunk: Chunk, num_classes: int) -> Indices:
    labels = chunk.labels
    if labels.shape != (len(chunk.images),):
        raise InputError(f"{chunk.origin} has {len(chunk.images):,} images but labels of shape {labels.shape}")
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{chunk.origin}: labels should be whole numbers, not {labels.dtype}")
    valid = (labels >= 0) & (labels < np.int64(num_classes)) & (labels == np.floor(labels))
    if not valid.all():
        raise InputError(f"{chunk.origin}: label {labels[~valid][0]} is not a whole number from 0 to {num_classes - 1}")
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
