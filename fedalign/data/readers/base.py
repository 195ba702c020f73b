"""What a reader gives the cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Chunk:
    """Images of one size, (N, H, W, C) uint8 or float32, and their labels. `origin` names them in errors."""

    images: NDArray[Any]
    labels: NDArray[Any]
    origin: str


@dataclass(frozen=True)
class Decoded:
    """A data set in its source's order. With no `classes`, they are numbered up to the highest label."""

    classes: Sequence[str] | None
    train: Iterable[Chunk]
    test: Iterable[Chunk]


@dataclass(frozen=True)
class Source:
    """Where a data set is. It is decoded again when any of `files` changes, and always if they are unknown."""

    name: str
    location: str
    root: str | None
    files: Sequence[Path | str] | None
    read: Callable[[], Decoded]
