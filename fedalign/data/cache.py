"""Decode once into files that every process maps into memory."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import DataSettings
from fedalign.data.batching import Indices
from fedalign.data.columns import CodedColumn
from fedalign.data.images.decoding import MixedDepthsError, MixedSizesError, write_decoded
from fedalign.data.images.resizing import Crop
from fedalign.data.limits import cache_folder, stays_small
from fedalign.data.readers.base import Source
from fedalign.data.tables.schema import FeatureValues, TableSchema
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError

FORMAT = 6  # raise it when a reader's output changes


@dataclass(frozen=True)
class StoredSplit:
    """A split as its source gives it. `images` also holds token sequences."""

    images: NDArray[Any]
    labels: Indices
    """As the reader gives them. After `with_targets`, one class or group for each example."""
    targets: NDArray[Any] | None = None
    """In regression, the numbers to predict. In multi-label, a 0 or 1 for each label."""
    features: FeatureValues = ()
    """A table's values. `images` is then empty, since the inputs depend on which rows train."""
    masks: NDArray[Any] | None = None
    """In segmentation, as in `Examples.masks`."""

    @classmethod
    def of_features(cls, features: FeatureValues, labels: Indices) -> "StoredSplit":
        """A split of a table."""
        return cls(np.empty((len(labels), 0), np.float32), labels, features=features)


@dataclass(frozen=True)
class Stored:
    """A whole data set, before any selection. `mean` and `std` are those of each channel of the training images."""

    train: StoredSplit
    test: StoredSplit | None
    classes: list[str]
    mean: list[float]
    std: list[float]
    digest: str
    columns: Mapping[str, Path | CodedColumn] = field(default_factory=dict)
    tokens: Tokens | None = None
    schema: TableSchema | None = None
    outputs: list[str] = field(default_factory=list)
    """The names of the logits, if `classes` names groups."""
    mask_values: list[int] = field(default_factory=list)
    """In segmentation, the value of each class in the source's masks."""
    written_answers: Mapping[bytes, str] = field(default_factory=dict)
    """In generation, each answer that its tokens do not spell as it was written, by its row's `pair_key`."""


def open_cached(source: Source, settings: DataSettings) -> Stored:
    """Open `source` from the cache, decoding it first if it is new or its files have changed."""
    resize, crop = settings.resize, repr(Crop.of(settings))
    size = f"up to {resize}" if stays_small(1, 1, resize) else resize
    options = [
        settings.layout,
        settings.image_column,
        settings.label_column,
        settings.interpolation,
        settings.task,
        crop,
    ]
    home = cache_folder() / "decoded" / _hash([FORMAT, source.name, source.location, size, *options])
    stamp = None if source.files is None else _stamp(source.files)
    if stamp and (stored := _open(home / stamp)):
        return stored

    from filelock import FileLock

    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            # Whoever held the lock may have built it.
            return (stamp and _open(home / stamp)) or _build(source, settings, home, stamp)
    except OSError as error:
        raise InputError(
            f"cannot write the data cache in {home}: {error.strerror or error}; set FEDALIGN_CACHE to another folder"
        ) from error


def _build(source: Source, settings: DataSettings, home: Path, stamp: str | None) -> Stored:
    scratch = home / "partial"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        _decode(source, settings, scratch)
        entry = home / (stamp or _hash((scratch / "about.json").read_text()))
        if stored := _open(entry):
            return stored
        for stale in home.iterdir():
            if stale.is_dir() and stale != scratch:
                shutil.rmtree(stale, ignore_errors=True)  # a run that has it mapped keeps its pages
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return _read(entry)


def _decode(source: Source, settings: DataSettings, folder: Path, **options: Any) -> None:
    """Decode `source` into `folder`, and start again in a larger form if the images differ in depth or size."""
    try:
        with ExitStack() as resources:
            decoded = replace(source.read(resources), task=settings.task)
            resizing: dict[str, Any] = {
                "interpolation": settings.interpolation or "bilinear",
                "crop": Crop.of(settings),
            }
            write_decoded(decoded, source.location, settings.resize, folder, **resizing, **options)
    except MixedDepthsError:
        _decode(source, settings, folder, **options, deep=True)
    except MixedSizesError:
        _decode(source, settings, folder, **options, enlarge=True)


def _open(entry: Path) -> Stored | None:
    """The cached data set in `entry`, or None if it is missing or damaged."""
    try:
        return _read(entry)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _read(entry: Path) -> Stored:
    about = json.loads((entry / "about.json").read_bytes())
    splits = {}
    for split, count in about["sizes"].items():
        # Copy-on-write, because PyTorch has no read-only tensors. Nothing writes, so the pages stay shared.
        images = np.memmap(entry / f"{split}-images", about["dtype"], "c", shape=(count, *about["shape"]))
        labels = np.memmap(entry / f"{split}-labels", about["label_dtype"], "c", shape=(count, *about["label_shape"]))
        splits[split] = StoredSplit(images, labels if labels.ndim > 1 else np.array(labels))
    columns = {name: (entry / f"column-{place}").resolve(strict=True) for place, name in enumerate(about["columns"])}
    facts = about["classes"], about["mean"], about["std"], about["digest"]
    return Stored(splits["train"], splits.get("test"), *facts, columns)


def _stamp(files: Sequence[str]) -> str:
    """A digest of the state of `files`. The change time notices a copy that kept the size and modification time."""
    try:
        states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, files)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    return _hash([(file, *state) for file, state in zip(files, states, strict=True)])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
