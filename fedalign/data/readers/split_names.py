"""Tell from their names which split each of a data set's files belongs to."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import and_

from fedalign.data.images.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.tree import Node
from fedalign.errors import InputError

SPLIT_NAMES = (*TRAIN_NAMES, *TEST_NAMES, "dev")


def words_of(name: str) -> list[str]:
    return re.split(r"[\W_]", name.lower())


def splits_of(names: Sequence[str]) -> list[str | None]:
    """The split that each file is named after, if any. What all names share is the data set's own name.

    Examples:
        >>> splits_of(["eye_test-train.csv", "eye_test-test.csv", "notes.csv"])
        ['train', 'test', None]
        >>> splits_of(["train-eye_test.csv", "test-eye_test.csv"])
        ['train', 'test']
    """
    found = [[word for word in words_of(name) if word in SPLIT_NAMES] for name in names]
    shared = reduce(and_, [Counter(words) for words in found if words] or [Counter()])
    own = [list(Counter(words) - shared) for words in found]
    return [words[-1] if words else None for words in (own if any(own) else found)]


def whole_shards(shards: list[Node]) -> list[Node]:
    """`shards`, unless their names say that there should be more."""
    numbered = re.search(r"\d+-of-(\d+)", shards[0].name)
    if numbered and int(numbered[1]) != len(shards):
        raise InputError(f"{shards[0]} is one of {int(numbered[1])} files, but {len(shards)} are there")
    return shards
