"""A data set as an experiment sees it: chosen classes and sizes, a validation split, normalisation."""

import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fedalign.config.base import nearest, squash
from fedalign.config.data import TEXTS, DataSettings
from fedalign.data.batching import Batch, Device, Examples, Images
from fedalign.data.cache import Stored, StoredSplit, open_cached
from fedalign.data.columns import read_column
from fedalign.data.preprocessing import batcher_for
from fedalign.data.sampling import Indices, stratified_order
from fedalign.data.sources import find_source
from fedalign.data.text import read_text
from fedalign.data.token_factory import read_tokens
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng

SPLITS = ("train", "validation", "test")
_MOST_LOGITS = 2**25


def load_data(settings: DataSettings) -> "Data":
    """Load the data set that `settings`, the config's `data` section, describes, decoding it unless it is cached.

    No seed affects the splits, so that no run is scored on examples that another trained on.
    """
    stored, root = _open(settings)
    data = Data(stored, settings, root)
    if data.holds_out_test and not data.tokens:
        warnings.warn(
            f"the data has no test split, so {settings.test_share * 100:g}% of it is held out as one (data.test_share)",
            stacklevel=1,
        )
    counts = np.bincount(data.examples("train").labels, minlength=len(data.classes))
    if unseen := [repr(data.classes[label]) for label in np.flatnonzero(counts == 0)]:
        more = f" and {len(unseen) - 5:,} more" if len(unseen) > 5 else ""
        warnings.warn(f"there is no training example of class {', '.join(unseen[:5])}{more}", stacklevel=1)
    return data


def _open(settings: DataSettings) -> tuple[Stored, str | None]:
    if settings.is_text:
        return read_text(settings) if settings.name in TEXTS else read_tokens(settings)
    source = find_source(settings)
    return open_cached(source, settings.resize), source.root


class Data:
    """A data set's "train", "validation" and "test" splits, as `load_data` returns them.

    Each split has a fixed, stratified order, so any prefix of it is a representative sample.

    Args:
        stored: The decoded data set.
        settings: The config's `data` section, which chooses classes, sizes, normalisation and augmentation.
        root: Where the data was found, if anywhere.
    """

    def __init__(self, stored: Stored, settings: DataSettings, root: str | None) -> None:
        self.batcher = batcher_for(stored, settings)
        kept = _kept_classes(stored.classes, settings.classes)
        self.root = root
        self.input_shape = self.batcher.input_shape
        """One input's (channels, height, width), or for text (positions,)."""
        self.tokens = stored.tokens
        """For text, its vocabulary and kind of target; else None."""
        self.classes = [stored.classes[index] for index in kept]
        self.is_plain_text = settings.name in TEXTS
        self.source_size = len(stored.train.labels)
        self.holds_out_test = stored.test is None
        self.columns = list(stored.columns)
        """The names of what the source says of each example, besides its image."""
        self._read_column = cache(lambda name: read_column(stored.columns[name]))
        keys = ["classes", "train_size", "validation", *["test_share"] * self.holds_out_test]
        self.selected_by = [f"data.{key}" for key in keys if getattr(settings, key)]
        """The settings that leave some of the source's training examples out of the "train" split."""

        label_of = np.full(len(stored.classes), -1)
        label_of[kept] = np.arange(len(kept))
        train_split, test_split = (stored.train, stored.test) if stored.test else _hold_out(stored.train, settings)
        train = _select(train_split, label_of, settings.train_size, "train")
        boundary = len(train) - _validation_size(settings.validation, len(train))
        test = _select(test_split, label_of, settings.test_size, "test")
        test = replace(test, images=train.images) if self.holds_out_test else test
        self._splits = dict(zip(SPLITS, (train[:boundary], train[boundary:], test), strict=True))
        selection = (stored.digest, kept, [self.size(split) for split in SPLITS])
        held_out = repr(settings.test_share) * self.holds_out_test
        self.fingerprint = hashlib.sha256((repr(selection) + held_out).encode()).hexdigest()[:16]

    @property
    def predicts_tokens(self) -> bool:
        """Whether each position has a target. The examples then have no classes but the one named "text"."""
        return self.tokens is not None and self.tokens.has_targets

    def at_most(self, examples: int) -> int:
        """`examples`, or fewer if their logits would take too much memory at once."""
        if self.tokens is None or not self.tokens.has_targets:
            return examples
        return max(1, min(examples, _MOST_LOGITS // (self.input_shape[0] * self.tokens.vocabulary)))

    def examples(self, split: str) -> Examples:
        """The examples of `split`: "train", "validation" or "test"."""
        return self._splits[split]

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


def _kept_classes(names: list[str], wanted: list[int | str] | None) -> list[int]:
    """In the data set's order, however they were listed."""
    if wanted is None:
        return list(range(len(names)))
    kept = sorted(_class_index(names, entry) for entry in wanted)
    if len(set(kept)) < len(kept):
        raise InputError(f"data.classes = {wanted} names a class twice")
    if len(kept) < 2:
        raise InputError(f"data.classes = {wanted} should name at least two classes")
    return kept


def _class_index(names: list[str], entry: int | str) -> int:
    if isinstance(entry, str):
        if entry in names:
            return names.index(entry)
        alike = [index for index, name in enumerate(names) if squash(name) == squash(entry)]
        if len(alike) == 1:
            return alike[0]
        if not entry.isdecimal():
            guess = nearest(entry, names)
            hint = f"did you mean {guess!r}?" if guess else f"the classes begin {', '.join(names[:10])}"
            raise InputError(f"data.classes: there is no class {entry!r}; {hint}")
    if not 0 <= int(entry) < len(names):
        raise InputError(f"data.classes: there is no class {entry}; they are numbered 0 to {len(names) - 1}")
    return int(entry)


def _hold_out(whole: StoredSplit, settings: DataSettings) -> tuple[StoredSplit, StoredSplit]:
    """A training and a test view of `whole`, in each of which the other's examples have the label −1."""
    count = min(max(1, round(settings.test_share * len(whole.labels))), len(whole.labels) - 1)
    is_test = np.zeros(len(whole.labels), bool)
    is_test[stratified_order(whole.labels, numpy_rng(0, "order", "held out"))[:count]] = True
    train, test = (replace(whole, labels=np.where(hidden, -1, whole.labels)) for hidden in (is_test, ~is_test))
    return train, test


def _select(stored: StoredSplit, label_of: Indices, size: int | None, split: str) -> Examples:
    labels = np.where(stored.labels < 0, -1, label_of[stored.labels])
    rows = np.flatnonzero(labels >= 0)
    if not len(rows):
        raise InputError(f"data.classes: none of these classes has a {split} example")
    if size is not None and size > len(rows):
        raise InputError(f"data.{split}_size = {size:,} is more than the {len(rows):,} {split} examples that there are")
    rows = rows[stratified_order(labels[rows], numpy_rng(0, "order", split))[:size]]
    return Examples(Images(stored.images), rows, labels[rows])


def _validation_size(setting: float, available: int) -> int:
    if setting >= 1 and setting != int(setting):
        raise InputError(f"data.validation = {setting} should be a share under 1 or a whole count")
    size = max(1, round(setting * available)) if 0 < setting < 1 else int(setting)
    if size >= available:
        raise InputError(
            f"data.validation = {setting:g} leaves none of the {available:,} training examples to train on"
        )
    return size
