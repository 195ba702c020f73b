"""Rows of numbers as a model gets them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fedalign.config.data import DataSettings
from fedalign.data.batching import Batch, Batcher, Device, Examples, Indices
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.images.preprocessing import IMAGE_KEYS
from fedalign.data.tables.schema import Feature, TableSchema
from fedalign.errors import InputError


class RowBatcher(Batcher):
    """Makes float32 batches of (examples, features) from rows that are standardised already."""

    def __init__(self, features: int, settings: DataSettings) -> None:
        if key := next((key for key in IMAGE_KEYS if getattr(settings, key)), None):
            raise InputError(f"data.{key} is for images, and cannot apply to rows of numbers")
        super().__init__((1, 1, features), [0], [1])
        self.input_shape = (features,)

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        for rows, labels in super()._cut(examples, moves, batch_size, where, False):
            yield rows.flatten(1), labels


class TensorBatcher(RowBatcher):
    """Makes batches of (examples, *shape) from a Dataset's tensors, which are stored as rows, with their own values."""

    def __init__(self, shape: tuple[int, ...], settings: DataSettings) -> None:
        # In regression, `normalize` standardises the label.
        refused = IMAGE_KEYS if settings.is_regression else ("normalize", *IMAGE_KEYS)
        if key := next((key for key in refused if getattr(settings, key)), None):
            raise InputError(f"data.{key} is for images, and tensors of shape {shape} reach the model as they are")
        super().__init__(math.prod(shape), settings)
        self.input_shape = shape

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        for rows, labels in super()._cut(examples, moves, batch_size, where, False):
            yield rows.view(-1, *self.input_shape), labels


def holds_vectors(stored: Stored) -> bool:
    """Whether the examples are vectors, which the cache stores as grey images of one row."""
    return stored.train.images.shape[1::2] == (1, 1)


def as_table(stored: Stored, kept: TableSchema | None) -> Stored:
    """The vectors in `stored` as a table with one column, "x". `kept` is the schema of an earlier run, if any."""
    width = stored.train.images.shape[2]
    schema = TableSchema(features=[Feature(column="x", width=width)])
    if kept and len(kept.mean) == width:
        schema = schema.model_copy(update={"mean": kept.mean, "std": kept.std, "target": kept.target})

    def rows(split: StoredSplit) -> StoredSplit:
        return StoredSplit.of_features([split.images.reshape(-1, width)], split.labels)

    digest = repr((stored.digest, schema.mean, schema.std, schema.target))
    return replace(
        stored, train=rows(stored.train), test=stored.test and rows(stored.test), digest=digest, schema=schema
    )
