"""Turn a table's column of labels into classes, or into numbers to predict."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.tables import cells
from fedalign.data.tables.features import warn_of_lookalikes
from fedalign.data.tables.files import Table
from fedalign.errors import InputError

_WHOLE = re.compile(r"-?\d+")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE][-+]\d+")
_NO_CLASS = re.compile(r"\?|[-+]?(inf|Inf|Infinity)")
_FEW_CLASSES, _WELL_FILLED = 20, 10
_HINT = 'To predict a number, set data.task = "regression"'


def labelled_split(candidates: Iterable[list[Table]], column: str, train: Sequence[Table]) -> list[Table]:
    """The first of `candidates` that has labels, or none. Benchmarks withhold them as −1, or leave them out."""
    withheld = {None} if "-1" in cells.names(train[0], column, required=False) else {None, "-1"}
    for tables in candidates:
        found = tables[0].find(column)
        if found and set(cells.names(tables[0], found, required=False)) - withheld:
            return tables
        warnings.warn(f"{tables[0].name} has no labels in a column {column!r}, so it is not used", stacklevel=1)
    return []


def targets_of(tables: Sequence[Table], column: str, decimal: str) -> NDArray[np.float64]:
    """The number in each row of `tables`."""
    parts = [cells.numbers(table, table.column(column), decimal) for table in tables]
    if any(part.shape[1] > 1 for part in parts):
        raise InputError(f"{tables[0].name}: {column!r} holds lists, and regression predicts one number a row")
    return np.concatenate(parts)[:, 0]


def class_names_of(tables: Sequence[Table], column: str) -> list[str]:
    """The class of each row of `tables`."""
    found = [_class_names(table, table.column(column)) for table in tables]
    counts = Counter(name for names in found for name in names)
    lone = [name for name, count in counts.items() if count == 1]
    # A class of one row is likely a slip if the others are well filled, or if it is the only word among numbers.
    words = [name for name in counts if not _WHOLE.fullmatch(name)]
    if lone and (counts.total() >= _WELL_FILLED * len(counts) or words == lone[:1]):
        place = next(
            table.place(names.index(lone[0])) for table, names in zip(tables, found, strict=True) if lone[0] in names
        )
        warnings.warn(f"{place}: no other row has the class {lone[0]!r}", stacklevel=1)
    return [name for names in found for name in names]


def ordered_classes(names: Sequence[str], table: Table, column: str) -> list[str]:
    """The classes among `names`: in the order that `table` declares, else by value or in alphabetical order."""
    classes = sorted(set(names))
    if len(classes) < 2:
        raise InputError(f"{table.name}: {column!r} has only one class; a classifier needs at least two")
    are_numbers = all(map(_WHOLE.fullmatch, classes))
    if len(classes) > min(limits.MAX_CLASSES, max(_FEW_CLASSES, len(names) / 2)):
        hint = _HINT if are_numbers else "Is data.label_column the right column?"
        raise InputError(f"{table.name}: {column!r} has {len(classes):,} classes in {len(names):,} rows. {hint}")
    warn_of_lookalikes(classes, table, column)
    declared = _declared(table, column)
    return [*declared, *(name for name in sorted(classes, key=int if are_numbers else str) if name not in declared)]


def _class_names(table: Table, column: str) -> list[str]:
    names, declared = cells.names(table, column), _declared(table, column)
    meaning = {str(label): name for label, name in enumerate(declared)}
    for name in dict.fromkeys(names):
        if _NO_CLASS.fullmatch(name) or (declared and name not in meaning):
            raise InputError(f"{table.place(names.index(name))}: {column!r} is {name}, which is no class")
        if _FRACTION.fullmatch(name):
            raise InputError(f"{table.place(names.index(name))}: {column!r} is {name}, which is no class. {_HINT}")
    return [meaning[name] for name in names] if declared else names


def _declared(table: Table, column: str) -> list[str]:
    """The names that a Hugging Face parquet file gives its labels."""
    return list(map(str, table.declared.get(column, {}).get("names", [])))
