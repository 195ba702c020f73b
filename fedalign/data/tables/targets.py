"""Regression's labels: standardised for the model, and put in ranges for what goes by classes."""

from dataclasses import replace

import numpy as np

from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.tables.schema import TableSchema
from fedalign.errors import InputError

_RANGES = 10


def with_ranges(stored: Stored) -> Stored:
    """`stored`, whose labels are numbers, with those as its `targets`, and up to ten ranges of them as its classes.

    The ranges hold about equally many training examples. Splits keep them in proportion, and partitions skew them.
    """
    values = stored.train.labels.astype(np.float64)
    if values.min() == values.max():
        raise InputError(f"every training label is {values[0]:g}, so there is nothing to predict")
    starts = np.unique(np.sort(values)[np.arange(_RANGES) * len(values) // _RANGES])

    def ranged(split: StoredSplit) -> StoredSplit:
        labels = np.searchsorted(starts[1:], split.labels, side="right")
        return StoredSplit(split.images, labels, split.labels.astype(np.float64))

    train = ranged(stored.train)
    ends = [values[train.labels == label].max() for label in range(len(starts))]
    names = [f"{low:g}" if low == high else f"{low:g} to {high:g}" for low, high in zip(starts, ends, strict=True)]
    test = stored.test and ranged(stored.test)
    return replace(stored, train=train, test=test, classes=names, schema=stored.schema or TableSchema())
