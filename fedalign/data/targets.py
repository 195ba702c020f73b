"""Labels that are not one class for each example: numbers, several labels, and masks.

Batches carry such labels as they are. Splits and partitions need one class for each example, so each example is also
put in a *group*, which `DataSettings.grouped_by` describes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.batching import IGNORED, Indices
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.selection import kept_classes
from fedalign.data.tables.schema import TableSchema
from fedalign.errors import InputError

_RANGES = 10
_USUAL_VOID = 255
_MASK_VALUES = 2**16
_PIXELS_AT_ONCE = 2**20
_MOST_PIXEL_CLASSES = 1_000
_LISTED = 6


def with_targets(stored: Stored, settings: DataSettings) -> Stored:
    """`stored`, with the labels of `settings.task` as its targets, and groups as its classes."""
    if settings.is_regression:
        return _with_numbers(stored)
    if settings.task == "multi-label":
        return _with_labels(stored, settings)
    return _with_masks(stored, settings) if settings.task == "segmentation" else stored


def pixel_counts(masks: NDArray[Any], rows: Indices, classes: int) -> Indices:
    """The pixels of each class in these `rows` of `masks`, which are coded as `Examples.masks` is, a row for each."""
    counts = [np.bincount(masks[row].ravel(), minlength=classes + 1)[1:] for row in rows]
    return np.array(counts, np.int64).reshape(-1, classes)


def _with_numbers(stored: Stored) -> Stored:
    """The groups are up to ten ranges of the label, which hold about equally many training examples."""
    values = stored.train.labels.astype(np.float64)
    if values.min() == values.max():
        raise InputError(f"every training label is {values[0]:g}, so there is nothing to predict")
    starts = np.unique(np.sort(values)[np.arange(_RANGES) * len(values) // _RANGES])

    def ranged(split: StoredSplit) -> StoredSplit:
        labels = np.searchsorted(starts[1:], split.labels, side="right")
        return replace(split, labels=labels, targets=split.labels.astype(np.float64))

    train = ranged(stored.train)
    ends = [values[train.labels == label].max() for label in range(len(starts))]
    names = [f"{low:g}" if low == high else f"{low:g} to {high:g}" for low, high in zip(starts, ends, strict=True)]
    test = stored.test and ranged(stored.test)
    return replace(stored, train=train, test=test, classes=names, schema=stored.schema or TableSchema())


def _with_labels(stored: Stored, settings: DataSettings) -> Stored:
    kept = kept_classes(stored.classes, settings.classes)
    splits = [replace(split, targets=split.labels[:, kept]) for split in _splits(stored)]
    stored = replace(stored, outputs=[stored.classes[label] for label in kept], digest=repr((stored.digest, kept)))
    return _grouped(stored, splits, lambda split: np.asarray(split.targets))


def _with_masks(stored: Stored, settings: DataSettings) -> Stored:
    names, values = _pixel_classes(stored, settings)
    # A negative value counts from the end, here as in `_values_in`.
    code_of = np.zeros(_MASK_VALUES, np.uint8 if len(values) < 2**8 else np.int16)
    code_of[values] = 1 + np.arange(len(values))
    limits.check_memory(sum(split.labels.size for split in _splits(stored)) * code_of.itemsize, "the set of masks")

    def coded(split: StoredSplit) -> StoredSplit:
        masks = np.empty(split.labels.shape, code_of.dtype)
        for rows in _pieces(masks):
            masks[rows] = code_of[split.labels[rows]]
        return replace(split, masks=masks)

    def counts(split: StoredSplit) -> Indices:
        return pixel_counts(np.asarray(split.masks), np.arange(len(split.labels)), len(names))

    stored = replace(stored, outputs=names, mask_values=values, digest=repr((stored.digest, values)))
    return _grouped(stored, list(map(coded, _splits(stored))), counts)


def _pixel_classes(stored: Stored, settings: DataSettings) -> tuple[list[str], list[int]]:
    """The classes' names, and the value that stands for each of them in the masks."""
    ignored, wanted = (settings.ignore_label, IGNORED), settings.classes
    found = [value for value in _values_in(stored) if value not in ignored]
    if stored.classes:
        if unnamed := [value for value in found if not 0 <= value < len(stored.classes)]:
            raise InputError(
                f"the masks hold {_listed(unnamed)}, and the data names the classes 0 to {len(stored.classes) - 1}; "
                "if a value marks pixels that do not count, set data.ignore_label to it"
            )
        values = kept_classes(stored.classes, wanted)
    elif wanted is not None:
        values = _listed_values(wanted)
    else:
        # With 0 alone, 255 is white in a black and white picture.
        void = [value for value in found if value < 0 or (value == _USUAL_VOID and len(found) > 2)]
        if void or len(found) > _MOST_PIXEL_CLASSES:
            raise InputError(
                f"the masks hold {len(found):,} values, {_listed(found)}. If {(void or found)[-1]} marks pixels that "
                "do not count, set data.ignore_label to it; or else list the classes' values in data.classes"
            )
        values = found
    if wanted is not None and settings.ignore_label in values:
        raise InputError(f"data.ignore_label = {settings.ignore_label} is one of data.classes; leave it out there")
    values = [value for value in values if value not in ignored]
    if len(values) < 2:
        raise InputError(f"the masks hold {len(values)} class(es) that count, and segmentation needs at least two")
    return [stored.classes[value] if stored.classes else str(value) for value in values], values


def _listed_values(wanted: Sequence[int | str]) -> list[int]:
    values = sorted(int(entry) for entry in wanted if str(entry).isdecimal() and int(entry) < _MASK_VALUES // 2)
    if len(set(values)) < len(wanted):
        raise InputError(
            f"the data names no classes, so data.classes = {wanted} should be values in its masks, each once"
        )
    return values


def _values_in(stored: Stored) -> list[int]:
    occurs = np.zeros(_MASK_VALUES, bool)
    for split in _splits(stored):
        for rows in _pieces(split.labels):
            occurs[split.labels[rows]] = True
    return sorted(np.flatnonzero(occurs).astype(np.uint16).view(np.int16).tolist())


def _grouped(stored: Stored, splits: list[StoredSplit], count: Callable[[StoredSplit], NDArray[Any]]) -> Stored:
    """`stored` with these `splits`. `count` gives a split's targets in each class, as (examples, classes).

    An example's group is the class of whose training targets it holds the largest share.
    """
    counts = list(map(count, splits))
    totals = counts[0].sum(axis=0)
    if not totals.any():
        raise InputError("no training example has any of the classes, so there is nothing to learn")
    if absent := [repr(stored.outputs[label]) for label in np.flatnonzero(totals == 0)]:
        warnings.warn(f"there is no training example of class {_listed(absent)}", stacklevel=1)
    weights = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
    groups = []
    for held in counts:
        groups.append(labels := np.empty(len(held), np.int64))
        for rows in _pieces(held):
            shares = held[rows] * weights
            labels[rows] = np.where(shares.any(axis=1), shares.argmax(axis=1), len(totals))
    names = [*stored.outputs, "no label"][: max(len(totals), *(1 + labels.max() for labels in groups))]
    train, *test = (replace(split, labels=labels) for split, labels in zip(splits, groups, strict=True))
    return replace(stored, train=train, test=test[0] if test else None, classes=names)


def _splits(stored: Stored) -> list[StoredSplit]:
    return [stored.train, stored.test] if stored.test else [stored.train]


def _pieces(array: NDArray[Any]) -> Iterator[slice]:
    """Slices of `array` that are small enough to work on in 64 bits."""
    step = max(1, _PIXELS_AT_ONCE // array[0].size)
    return (slice(start, start + step) for start in range(0, len(array), step))


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items if len(items) <= _LISTED else [*items[: _LISTED - 2], "…", items[-1]]))
