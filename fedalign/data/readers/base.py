"""What a reader is told of a data set, and the form in which it hands examples to the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data.columns import SourceColumns
from fedalign.data.readers.tree import Node

CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Wanted:
    """What is known of a data set before its files are read."""

    name: str
    num_classes: int | None = None
    classes: Sequence[str] | None = None
    shape: tuple[int, int, int] | None = None  # height, width, channels
    resize: int | None = None
    image_column: str | None = None
    label_column: str | None = None
    interpolation: str = "bilinear"
    task: str = "classification"


@dataclass(frozen=True)
class Chunk:
    """Images of one size, (N, H, W, C) uint8, uint16 or float32, and their labels. Errors name `origin`."""

    images: NDArray[Any]
    labels: NDArray[Any]
    origin: str


@dataclass(frozen=True)
class Decoded:
    """A data set in its source's order. With no `classes`, they are numbered up to the highest label."""

    classes: Sequence[str] | None
    train: Iterable[Chunk]
    test: Iterable[Chunk] | None  # None if the source has no test split
    examples: int = 0  # in both splits, if that is known beforehand
    columns: SourceColumns = field(default_factory=dict)
    task: str = "classification"  # what the labels are


@dataclass(frozen=True)
class Found:
    """A layout recognised in a folder, not yet read."""

    files: Sequence[Node]
    read: Callable[[], Decoded]


# Gives None if the folder shows no sign of the layout, and raises InputError if it holds only a part of it.
FolderLayout = Callable[[Node, Wanted], Found | None]


@dataclass(frozen=True)
class Source:
    """Where a data set is. It is decoded again when any of `files` changes, and always if they are unknown."""

    name: str
    location: str
    root: str | None
    files: Sequence[str] | None
    read: Callable[[ExitStack], Decoded]  # what it opens stays open until the stack closes


def in_chunks(examples: Iterable[tuple[NDArray[Any], Any, str]]) -> Iterator[Chunk]:
    """Stack consecutive (image, label, origin) triples of one shape and type. A chunk has its first image's origin."""
    images: list[NDArray[Any]] = []
    labels: list[Any] = []
    first = ""
    for image, label, origin in examples:
        alike = bool(images) and (image.shape, image.dtype) == (images[0].shape, images[0].dtype)
        alike = alike and getattr(label, "shape", ()) == getattr(labels[0], "shape", ())
        if not alike or len(images) * image.nbytes >= CHUNK_BYTES:
            if images:
                yield Chunk(np.stack(images), np.array(labels), first)
            images, labels, first = [], [], origin
        images.append(image)
        labels.append(label)
    if images:
        yield Chunk(np.stack(images), np.array(labels), first)
