"""Read the labels of a multi-label table: a column of 0 or 1 for each label, or one column of lists."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.tables import cells
from fedalign.data.tables.columns import classes_of
from fedalign.data.tables.sheets import Sheet
from fedalign.errors import InputError

Flags = NDArray[np.uint8]
"""An array of (rows, labels), which is 1 where a row has a label."""
_FLAGS = dict.fromkeys(("0", "false", "no", "n", "f"), 0) | dict.fromkeys(("1", "true", "yes", "y", "t"), 1)


def labels_in_columns(sheets: Sequence[Sheet], columns: Sequence[str], known: Sequence[str]) -> tuple[list[str], Flags]:
    """The labels' names and flags. They are in the order of the `known` labels, an earlier run's, if those match."""
    if len(set(columns)) < len(columns):
        raise InputError(f"data.label_columns names {max(columns, key=columns.count)!r} twice")
    names = list(known if set(known) == set(columns) else columns)
    by_sheet = [np.stack([_flags(sheet, sheet.column(name)) for name in names], axis=1) for sheet in sheets]
    return names, np.concatenate(by_sheet)


def labels_in_lists(
    train: Sequence[Sheet], test: Sequence[Sheet], column: str, known: Sequence[str]
) -> tuple[list[str], Flags]:
    """The labels' names and flags, from a list of labels in each row. Equally long lists of 0 and 1 are the flags."""
    items, lengths = zip(*(_items(sheet, sheet.column(column)) for sheet in (*train, *test)), strict=True)
    counts = np.concatenate(lengths)
    if not counts.any():
        raise InputError(f"{train[0].name}: every list in {column!r} is empty")
    written = {name for sheet in items for name in cells.names(sheet, sheet.column(column))}
    if counts.min() == counts.max() > 1 and written <= {"0", "1", "false", "true"}:
        flags = np.concatenate([_flags(sheet, sheet.column(column)) for sheet in items])
        return list(map(str, range(counts[0]))), flags.reshape(len(counts), -1)
    classes, names = classes_of(items[: len(train)], items[len(train) :], column, known)
    limits.check_memory(len(counts) * len(classes), train[0].name)
    flags, label_of = np.zeros((len(counts), len(classes)), np.uint8), {name: at for at, name in enumerate(classes)}
    flags[np.repeat(np.arange(len(counts)), counts), [label_of[name] for name in names]] = 1
    return classes, flags


def _flags(sheet: Sheet, column: str) -> Flags:
    names = cells.names(sheet, column)
    for name in dict.fromkeys(names):
        if name.lower() not in _FLAGS:
            raise InputError(
                f"{sheet.place(names.index(name))}: {column!r} should be 0 or 1, true or false, or yes or no, "
                f"not {name[:40]!r}"
            )
    return np.array([_FLAGS[name.lower()] for name in names], np.uint8)


def _items(sheet: Sheet, column: str) -> tuple[Sheet, NDArray[np.int64]]:
    """A sheet with a row for each item in the lists of `column`, and the length of each list."""
    lists = sheet.cells[column]
    if not cells.is_list(lists):
        raise InputError(
            f"{sheet.name}: {column!r} should hold a list of labels in each row, as JSON lines and parquet can. "
            "For a column of 0 or 1 for each label, name those columns in data.label_columns"
        )
    if lists.null_count:
        cells.refuse_missing(sheet, column, lists.is_null().to_numpy(), ", and a row with no labels needs []")
    lengths = pc.list_value_length(lists).to_numpy()
    items, declared = {column: pc.list_flatten(lists)}, {column: sheet.declared.get(column, {}).get("feature", {})}
    return replace(sheet, cells=items, numbers=np.repeat(sheet.numbers, lengths), declared=declared), lengths
