"""Choose a data set's classes and examples, and hold some out for testing and validation."""

from dataclasses import replace

import numpy as np

from fedalign.config.base import nearest, squash
from fedalign.config.data import DataSettings
from fedalign.data.batching import Examples, Images
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.sampling import Indices, stratified_order
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng

SPLITS = ("train", "validation", "test")


def kept_classes(names: list[str], wanted: list[int | str] | None) -> list[int]:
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


def divided(stored: Stored, label_of: Indices, settings: DataSettings, clients: Indices | None) -> dict[str, Examples]:
    """The three splits. If `clients` gives each source row's client, none loses its last row to the other two."""
    train_split, test_split = (stored.train, stored.test) if stored.test else _hold_out(stored.train, settings, clients)
    train = _select(train_split, label_of, settings.train_size, "train")
    test = _select(test_split, label_of, settings.test_size, "test")
    backwards, count = np.arange(len(train))[::-1], _validation_size(settings.validation, len(train))
    is_held = np.zeros(len(train), bool)
    is_held[_held_out(backwards, count, None if clients is None else clients[train.rows], "data.validation")] = True
    test = test if stored.test else replace(test, images=train.images)
    return dict(zip(SPLITS, (train[~is_held], train[is_held], test), strict=True))


def _hold_out(whole: StoredSplit, settings: DataSettings, clients: Indices | None) -> tuple[StoredSplit, StoredSplit]:
    """A training and a test view of `whole`, in each of which the other's examples have the label −1."""
    count = min(max(1, round(settings.test_share * len(whole.labels))), len(whole.labels) - 1)
    is_test = np.zeros(len(whole.labels), bool)
    order = stratified_order(whole.labels, numpy_rng(0, "order", "held out"))
    is_test[_held_out(order, count, clients, "data.test_share")] = True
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


def _held_out(order: Indices, count: int, clients: Indices | None, key: str) -> Indices:
    """The first `count` entries of `order`, passing over any that would leave a client with no example.

    Args:
        order: The examples, in the order in which they are to be taken.
        count: How many to take.
        clients: The client of each example, if there are natural clients.
        key: The setting that asks for them.
    """
    if clients is None or not count:
        return order[:count]
    from_the_end = np.unique(clients[order[::-1]], return_index=True)[1]
    spare = np.delete(order, len(order) - 1 - from_the_end)
    if len(spare) < count:
        raise InputError(
            f"{key} holds out {count:,} of {len(order):,} examples, but only {len(spare):,} can be spared if each of "
            f"the {len(from_the_end):,} clients keeps one to train on; lower it, or add examples"
        )
    return spare[:count]
