"""What a source says of each example besides its image and label, such as who wrote it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedalign.data.sampling import Indices

SourceColumns = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]
"""By name, a column's values in the training and the test split. None is a missing value."""


@dataclass(frozen=True)
class Column:
    """Each example's place among the sorted `values`, or −1 if it has none."""

    values: list[Any]
    train: Indices
    test: Indices


def encode_column(train: Sequence[Any], test: Sequence[Any]) -> bytes:
    values = sorted({*train, *test} - {None}, key=lambda value: (isinstance(value, str), value))
    code_of = {value: code for code, value in enumerate(values)}
    return json.dumps([values, *([code_of.get(value, -1) for value in split] for split in (train, test))]).encode()


def read_column(file: Path | Column) -> Column:
    if isinstance(file, Column):
        return file
    values, train, test = json.loads(file.read_bytes())
    return Column(values, np.array(train, np.int64), np.array(test, np.int64))
