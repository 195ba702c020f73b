"""Tell which split each of a data set's files belongs to, and which split serves for testing."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import and_
from typing import Any

from fedalign.data.images.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.tree import Node
from fedalign.errors import InputError

SPLIT_NAMES = (*TRAIN_NAMES, *TEST_NAMES, "dev")


def splits_of(names: Sequence[str]) -> list[str | None]:
    """The split that each file is named after, if any. A word that all names share is part of the data set's name.

    Examples:
        >>> splits_of(["eye_test-train.csv", "eye_test-test.csv", "notes.csv"])
        ['train', 'test', None]
        >>> splits_of(["train-eye_test.csv", "test-eye_test.csv"])
        ['train', 'test']
    """
    found = [[word for word in re.split(r"[\W_]", name.lower()) if word in SPLIT_NAMES] for name in names]
    shared = reduce(and_, [Counter(words) for words in found if words] or [Counter()])
    own = [list(Counter(words) - shared) for words in found]
    return [words[-1] if words else None for words in (own if any(own) else found)]


def first_labelled(candidates: Iterable[list[Any]], has_labels: Callable[[Any], bool]) -> list[Any]:
    """The shards of the first of the `candidates` for a test split that has labels, or none."""
    for shards in candidates:
        if any(map(has_labels, shards)):
            return shards
        warnings.warn(f"{shards[0].name} has no labels, so it is not used", stacklevel=1)
    return []


def whole_shards(shards: list[Node]) -> list[Node]:
    """Return `shards`, or refuse them if names such as 00001-of-00003 show that some are missing."""
    numbered = re.search(r"\d+-of-(\d+)", shards[0].name)
    if numbered and int(numbered[1]) != len(shards):
        raise InputError(f"{shards[0]} is one of {int(numbered[1])} files, but {len(shards)} are there")
    return shards
