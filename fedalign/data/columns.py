"""What a source says of each example besides its image and label, such as who wrote it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedalign.config.base import squash
from fedalign.data.batching import Indices

CLIENT_COLUMNS = ("client", "client_id", "user_id", "writer_id")
SourceColumns = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]
"""By name, a column's values in the training and the test split. None is a missing value."""


@dataclass(frozen=True)
class CodedColumn:
    """Each example's place among the sorted `values`, or −1 if it has none."""

    values: list[Any]
    train: Indices
    test: Indices


def declared_features(schema: Any) -> Mapping[str, Any]:
    """What the `datasets` library noted of each column in an Arrow `schema`, such as the names of its classes."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    return {name: feature for name, feature in about.get("features", {}).items() if isinstance(feature, dict)}


def column_of(train: Sequence[Any], test: Sequence[Any]) -> CodedColumn:
    """The column with these values in the training and the test split."""
    values = sorted({*train, *test} - {None}, key=lambda value: (isinstance(value, str), value))
    code_of = {value: code for code, value in enumerate(values)}
    return CodedColumn(
        values, *(np.array([code_of.get(value, -1) for value in split], np.int64) for split in (train, test))
    )


def encode_column(train: Sequence[Any], test: Sequence[Any]) -> bytes:
    """The column as the cache stores it."""
    column = column_of(train, test)
    return json.dumps([column.values, column.train.tolist(), column.test.tolist()]).encode()


def find_clients(columns: Collection[str], name: str | None) -> str | None:
    """The column called `name`, if there is one. With None or "auto", the only column with a name like "client"."""
    wanted = CLIENT_COLUMNS if name in (None, "auto") else [str(name)]
    found = [column for column in columns if column in wanted]
    found = found or [column for column in columns if squash(column) in map(squash, wanted)]
    return found[0] if len(found) == 1 else None


def read_column(file: Path | CodedColumn) -> CodedColumn:
    """The column in the cache's `file`. A table's columns are in memory already."""
    if isinstance(file, CodedColumn):
        return file
    values, train, test = json.loads(file.read_bytes())
    return CodedColumn(values, np.array(train, np.int64), np.array(test, np.int64))
