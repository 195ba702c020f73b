"""Turn a table's columns into vectors: numbers as they are, and words as one input for each category."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.tables import cells
from fedalign.data.tables.files import Table
from fedalign.data.tables.schema import Feature
from fedalign.errors import InputError

_ROW_NUMBERS = re.compile(r"id|idx|index|unnamed: 0|__index_level_\d+__", re.IGNORECASE)
_FEW_CATEGORIES, _MOST_CATEGORIES = 5, 1_000
# The values in double precision, the training rows among them, and those centred.
_BYTES_A_VALUE = 24


def choose_features(train: Sequence[Table], others: Collection[str], decimal: str) -> list[Feature]:
    """The features of the `train` tables: every column but the `others`, and but for any that numbers the rows."""
    first, features = train[0], []
    for column in (column for column in first.columns if column not in others):
        if _ROW_NUMBERS.fullmatch(column):
            # Files are often sorted by label, and a row's number then gives the label away.
            warnings.warn(f"{first.name}: {column!r} is left out of the features, as an index", stacklevel=1)
        elif cells.holds_numbers(first, column):
            width = cells.numbers(first, column, decimal).shape[1] if cells.is_nested(first, column) else 1
            features.append(Feature(column=column, width=width))
        else:
            categories = _categories(train, column)
            features.append(Feature(column=column, width=len(categories), categories=categories))
    if not features:
        raise InputError(f"{first.name} has no column of features; for texts, set data.text_column")
    return features


def feature_rows(tables: Sequence[Table], features: Sequence[Feature], decimal: str) -> NDArray[np.float64]:
    """The rows of `tables` as (rows, inputs), not yet standardised."""
    shape = sum(map(len, tables)), sum(feature.width for feature in features)
    limits.check_memory(shape[0] * shape[1] * _BYTES_A_VALUE, tables[0].name)
    return np.vstack([np.hstack([_values(table, feature, decimal) for feature in features]) for table in tables])


def warn_of_lookalikes(names: Iterable[str], table: Table, column: str) -> None:
    """Warn if two of a column's `names` differ only in case, width, inner spaces, leading zeros or a full stop."""
    seen: dict[str, str] = {}
    for name in names:
        # Single letters are classes of their own in handwriting and in text.
        plain = unicodedata.normalize("NFKC", name).casefold().lstrip("0").rstrip(".\0")
        other = seen.setdefault(" ".join(plain.split()), name)
        if other != name and not (len(name) == 1 and other == name.swapcase()):
            warnings.warn(f"{table.name}: {column!r} has both {other!r} and {name!r}, which count as two", stacklevel=1)
            return


def _categories(train: Sequence[Table], column: str) -> list[str]:
    found = sorted({name for table in train for name in cells.names(table, table.column(column))})
    rows = sum(map(len, train))
    if len(found) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, rows / 2)):
        raise InputError(
            f"{train[0].name}: {column!r} is not numbers, and has too many values for categories ({len(found):,} in "
            f"{rows:,} rows, such as {found[0][:40]!r}). Name it in data.text_column if it is the text to learn from, "
            "and else in data.ignore_columns"
        )
    warn_of_lookalikes(found, train[0], column)
    return found


def _values(table: Table, feature: Feature, decimal: str) -> NDArray[np.float64]:
    column = table.column(feature.column, "The model reads it.")
    if feature.categories is None:
        values = cells.numbers(table, column, decimal)
        if values.shape[1] != feature.width:
            raise InputError(f"{table.place(0)}: {column!r} has {values.shape[1]} values, not {feature.width}")
        return values
    names, place_of = cells.names(table, column), {name: place for place, name in enumerate(feature.categories)}
    places = np.array([place_of.get(name, -1) for name in names])
    if len(unknown := np.flatnonzero(places < 0)):
        warnings.warn(
            f"{table.place(unknown[0])}: no training row has {names[unknown[0]]!r} for {column!r}, so the model gets "
            f"none of its categories for {len(unknown):,} such row(s)",
            stacklevel=1,
        )
    return (places[:, None] == np.arange(feature.width)).astype(np.float64)
