"""Choose a data set's classes and examples, and hold some out for testing and validation."""

import warnings
from dataclasses import replace

import numpy as np

from fedalign.config.base import nearest, squash
from fedalign.config.data import DataSettings
from fedalign.data.batching import Examples, Images, Indices, stratified_order
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.readers.classes import joined_names
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng

SPLITS = ("train", "validation", "test")
# NSL-KDD means a sixth of its test set to be of new classes. Much more is a sign of other spellings, or other data.
_MOST_UNTRAINED, _MOST_RENAMED = 1 / 3, 0.05


def with_joined_classes(stored: Stored, settings: DataSettings) -> Stored:
    """`stored`, in which classes that differ only in spelling, such as train/Cat and test/cat, are one class."""
    # A list that repeats a name, as ImageNet's does, numbers its classes on purpose.
    if len(set(stored.classes)) < len(stored.classes):
        return stored
    counts = np.bincount(stored.train.labels, minlength=len(stored.classes)).tolist()
    joined = joined_names(dict(zip(stored.classes, counts, strict=True)), "among the classes", settings)
    classes = [name for name in stored.classes if joined[name] == name]
    if classes == stored.classes:
        return stored
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of[joined[name]] for name in stored.classes])
    test = stored.test and replace(stored.test, labels=labels[stored.test.labels])
    return replace(stored, train=replace(stored.train, labels=labels[stored.train.labels]), test=test, classes=classes)


def check_classes_are_trained(stored: Stored, kept: list[int], trained_labels: Indices) -> None:
    """Refuse a test split of classes that the training split lacks, and note any of the `kept` that do not train."""

    def listed(chosen: Indices) -> str:
        more = f" and {len(chosen) - 5:,} more" if len(chosen) > 5 else ""
        return ", ".join(repr(stored.classes[kept[label]]) for label in chosen[:5]) + more

    train, test = (
        np.bincount(split.labels, minlength=len(stored.classes))[kept]
        for split in (stored.train, stored.test or stored.train)
    )
    only_tested, only_trained = np.flatnonzero((test > 0) & (train == 0)), np.flatnonzero((train > 0) & (test == 0))
    share = test[only_tested].sum() / test.sum()
    if share >= (_MOST_RENAMED if len(only_tested) == len(only_trained) else _MOST_UNTRAINED):
        others = f", which has {listed(only_trained)} instead" if len(only_trained) else ""
        raise InputError(
            f"{share:.0%} of the test examples are of class {listed(only_tested)}, unknown to the training split"
            f"{others}. Give both splits the same class names, or choose classes with data.classes"
        )
    if len(untrained := np.flatnonzero(np.bincount(trained_labels, minlength=len(kept)) == 0)):
        tested = f", so {share:.1%} of the test examples can only count as errors" if share else ""
        warnings.warn(f"there is no training example of class {listed(untrained)}{tested}", stacklevel=1)


def kept_classes(names: list[str], wanted: list[int | str] | None) -> list[int]:
    """The labels of the `wanted` classes among `names`, in the data set's order."""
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


def divided(
    stored: Stored, label_of: Indices, settings: DataSettings, clients: Indices | None
) -> tuple[dict[str, Examples], Indices]:
    """The three splits, and the rows of `stored.train` that are not held out for testing.

    If `clients` gives each source row's client, every client keeps a row to train on.
    """
    train_split, test_split = (stored.train, stored.test) if stored.test else _hold_out(stored.train, settings, clients)
    train = _select(train_split, label_of, settings.train_size, "train")
    test = _select(test_split, label_of, settings.test_size, "test")
    backwards, count = np.arange(len(train))[::-1], _validation_size(settings.validation, len(train))
    is_held = np.zeros(len(train), bool)
    is_held[_held_out(backwards, count, None if clients is None else clients[train.rows], "data.validation")] = True
    test = test if stored.test else replace(test, images=train.images)
    splits = dict(zip(SPLITS, (train[~is_held], train[is_held], test), strict=True))
    return splits, np.flatnonzero(train_split.labels >= 0)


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
