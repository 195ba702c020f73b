"""A data set as an experiment sees it: chosen classes and sizes, a validation split, normalisation."""

import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch

from fedalign.config.data import TEXTS, DataSettings
from fedalign.data.batching import IGNORED, Batch, Batcher, Device, Examples, Images, Indices
from fedalign.data.cache import Stored
from fedalign.data.columns import find_clients, read_column
from fedalign.data.images.decoding import channel_moments
from fedalign.data.images.preprocessing import batcher_for
from fedalign.data.readers.factory import tensor_shape
from fedalign.data.registry import open_source
from fedalign.data.selection import SPLITS, check_classes_are_trained, divided, kept_classes
from fedalign.data.tables.rows import RowBatcher, TensorBatcher
from fedalign.data.tables.schema import TableSchema, moments
from fedalign.data.targets import pixel_counts, with_targets
from fedalign.errors import InputError

_MOST_LOGITS = 2**25
_MOST_PIXELS = 2**18


def load_data(settings: DataSettings, schema: TableSchema | None = None) -> "Data":
    """Load the data set that `settings`, the config's `data` section, describes, decoding it unless it is cached.

    No seed affects the splits, so that no run is scored on examples that another trained on. With `schema`, an earlier
    run's, a table's rows are read and standardised as they were in that run.
    """
    stored, root = open_source(settings, schema)
    data = Data(with_targets(stored, settings), settings, root)
    if data.holds_out_test and not data.is_plain_text:
        warnings.warn(
            f"the data has no test split, so {settings.test_share * 100:g}% of it is held out as one (data.test_share)",
            stacklevel=1,
        )
    return data


def images_at_once(shape: tuple[int, ...], classes: int) -> int:
    """How many images of `shape` to segment in one batch, so that their activations and logits take little memory."""
    return max(1, min(_MOST_PIXELS, _MOST_LOGITS // classes) // (shape[1] * shape[2]))


def _batcher(stored: Stored, settings: DataSettings, not_held_out: Indices) -> Batcher:
    """The batcher for `stored`. Images are normalised by the training rows that are `not_held_out` for testing.

    The chosen classes, size and validation split play no part, so that all runs on one source can be merged.
    """
    if stored.schema and stored.schema.features:
        return RowBatcher(stored.schema.inputs, settings)
    if (shape := tensor_shape(settings.name)) is not None:
        return TensorBatcher(shape, settings)
    is_measured = settings.normalize and not stored.tokens and None in (settings.mean, settings.std)
    if is_measured and len(not_held_out) < len(stored.train.labels):
        mean, std = channel_moments(stored.train.images, not_held_out)
        stored = replace(stored, mean=mean, std=std)
    return batcher_for(stored, settings)


class Data:
    """A data set's "train", "validation" and "test" splits, as `load_data` returns them.

    Each split has a fixed, stratified order, so any prefix of it is a representative sample.

    Args:
        stored: The decoded data set.
        settings: The config's `data` section, which chooses classes, sizes, normalisation and augmentation.
        root: Where the data was found, if anywhere.
    """

    def __init__(self, stored: Stored, settings: DataSettings, root: str | None) -> None:
        kept = kept_classes(stored.classes, None if stored.outputs else settings.classes)
        self.root = root
        self.tokens = stored.tokens
        """For text, its vocabulary and kind of target; else None."""
        self.groups = [stored.classes[index] for index in kept]
        """What splits keep in proportion and partitions skew: the classes, or what stands for them in another task."""
        self.classes = stored.outputs or self.groups
        """The name of each class or label. In regression, ranges of the number to predict."""
        self.mask_values, self.written_answers = stored.mask_values, stored.written_answers
        self.task, self.is_regression = settings.task, settings.is_regression
        self.is_plain_text = settings.name in TEXTS
        self.source_size = len(stored.train.labels)
        self.holds_out_test = stored.test is None
        self.columns = list(stored.columns)
        """The names of what the source says of each example, besides its image."""
        columns = stored.columns  # the function below must not keep a table's raw values alive
        self._read_column = cache(lambda name: read_column(columns[name]))
        keys = [] if stored.outputs else ["classes"]
        keys += ["train_size", "validation", *(["test_share"] if self.holds_out_test else [])]
        self.selected_by = [f"data.{key}" for key in keys if getattr(settings, key)]
        """The settings that leave some of the source's training examples out of the "train" split."""

        label_of = np.full(len(stored.classes), -1)
        label_of[kept] = np.arange(len(kept))
        self.client_column = find_clients(self.columns, settings.client_column) if settings.client_column else None
        """The column whose clients each keep a training example, if the settings name one."""
        if self.columns and settings.client_column not in (None, "auto") and not self.client_column:
            raise InputError(
                f"partition.column should name the clients' column, among {', '.join(self.columns)}, and so should "
                "any data.client_column"
            )
        self._splits, not_held_out = divided(stored, label_of, settings, None)
        selection = repr((stored.digest, kept, [self.size(split) for split in SPLITS]))
        if self.holds_out_test:
            selection += repr(settings.test_share)
        if self.client_column:
            clients, plain = self._read_column(self.client_column).train, self._splits["train"].rows
            self._splits, not_held_out = divided(stored, label_of, settings, clients)
            if not np.array_equal(plain, self._splits["train"].rows):
                selection += hashlib.sha256(clients.tobytes()).hexdigest()
        self.fingerprint = hashlib.sha256(selection.encode()).hexdigest()[:16]
        if settings.has_classes:
            check_classes_are_trained(stored, kept, self._splits["train"].labels)
        self._attach_targets(stored)
        self.batcher = _batcher(stored, settings, not_held_out)
        self.input_shape = self.batcher.input_shape
        """One input's (channels, height, width), for text (positions,), or for a table's rows (features,)."""
        self.schema = stored.schema and self._standardise(stored, stored.schema, normalize=settings.normalize)
        """For a table or a regression: its columns, and how its values are standardised. Else None."""

    def _attach_targets(self, stored: Stored) -> None:
        """Give each split its masks, or its several labels."""
        train_masks = None if stored.train.masks is None else Images(stored.train.masks)
        for name, examples in self._splits.items():
            source = stored.test if name == "test" and stored.test else stored.train
            if source.masks is not None:
                masks = train_masks if source is stored.train else Images(source.masks)
                self._splits[name] = replace(examples, masks=masks)
            elif source.targets is not None and not self.is_regression:
                self._splits[name] = replace(examples, targets=source.targets[examples.rows].astype(np.float32))

    def _standardise(self, stored: Stored, schema: TableSchema, *, normalize: bool) -> TableSchema:
        """Standardise features and targets by the "train" split alone, unless `schema` already says how."""
        trained, own_test = self._splits["train"].rows, stored.test or stored.train
        if schema.features:
            if not schema.mean:
                fills = any(np.isnan(values).any() for values in chain(stored.train.features, own_test.features))
                schema = schema.fitted(stored.train.features, trained, normalize=normalize, fills=fills)
            train = Images(schema.standardised(stored.train.features))
            images = train, train, Images(schema.standardised(stored.test.features)) if stored.test else train
            self._splits = {
                name: replace(self._splits[name], images=one) for name, one in zip(SPLITS, images, strict=True)
            }
        if not self.is_regression or stored.train.targets is None or own_test.targets is None:
            return schema.model_copy(update={"classes": self.classes})
        mean, std = schema.target or (moments(stored.train.targets[trained]) if normalize else (0, 1))
        for name, examples in self._splits.items():
            targets = (own_test.targets if name == "test" else stored.train.targets)[examples.rows]
            self._splits[name] = replace(examples, targets=((targets - mean) / std).astype(np.float32))
        return schema.model_copy(update={"target": (float(mean), float(std))})

    @property
    def predicts_tokens(self) -> bool:
        """Whether each position has a target. The examples then have no classes but the one named "text"."""
        return self.tokens is not None and self.tokens.has_targets

    def at_most(self, examples: int) -> int:
        """`examples`, or fewer if their logits would take too much memory at once."""
        if self.task == "segmentation":
            return min(examples, images_at_once(self.input_shape, len(self.classes)))
        if self.tokens is None or not self.tokens.has_targets:
            return examples
        return max(1, min(examples, _MOST_LOGITS // (self.batcher.positions * self.tokens.vocabulary)))

    def examples(self, split: str) -> Examples:
        """The examples of `split`: "train", "validation" or "test"."""
        return self._splits[split]

    def class_totals(self, examples: Examples) -> Indices:
        """For each class: how many of `examples` have it or, in segmentation, how many of their pixels."""
        if examples.masks is not None:
            masks = examples.masks.on(torch.device("cpu")).numpy()
            return pixel_counts(masks, examples.rows, len(self.classes)).sum(axis=0)
        if examples.targets is not None and not self.is_regression:
            return np.count_nonzero(examples.targets, axis=0)
        return np.bincount(examples.labels, minlength=len(self.classes))

    def example_digests(self) -> set[bytes]:
        """A digest of each input of the "train" split, before augmentation, by which two data sets' overlap shows."""
        train = self._splits["train"]
        inputs = train.images.on(torch.device("cpu")).numpy()
        rows = (inputs[row] for row in train.rows)
        if self.tokens and self.tokens.longest:
            # A table's texts are filled out to that table's own width.
            rows = (row[(row != IGNORED) & (row != self.tokens.pad)] for row in rows)
        return {hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows}

    def column(self, name: str, split: str, rows: Indices) -> tuple[Indices, list[Any]]:
        """For these `rows` of `split`: each one's place among the column's sorted values, or −1; and those values."""
        column = self._read_column(name)
        return (column.test if split == "test" and not self.holds_out_test else column.train)[rows], column.values

    def size(self, split: str) -> int:
        """The number of examples in `split`."""
        return len(self._splits[split])

    def batches(
        self, split: str, batch_size: int, *, limit: int | None = None, device: Device = None
    ) -> Iterator[Batch]:
        """Iterate once over a split in its fixed order, as (inputs, labels) batches without augmentation.

        Args:
            split: "train", "validation" or "test".
            batch_size: Examples in a batch; the last may have fewer.
            limit: Use only the first this many examples. All by default.
            device: Where to put the batches. The CPU by default.
        """
        return self.batcher.in_order(self._splits[split][:limit], batch_size, device)

    def training_batches(self, batch_size: int, rng: np.random.Generator, *, device: Device = None) -> Iterator[Batch]:
        """Iterate over one shuffled, augmented epoch of all training examples.

        `rng` draws the order and the augmentations. `batch_size` and `device` are as in `batches`.
        """
        train = self._splits["train"]
        return self.batcher.shuffled(train, batch_size, -(-len(train) // batch_size), rng, device)
