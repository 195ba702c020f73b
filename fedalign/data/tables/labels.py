"""Turn a table's column of labels into classes, or into numbers to predict."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.readers.classes import joined_names, plain_name
from fedalign.data.readers.split_names import first_labelled
from fedalign.data.tables import cells
from fedalign.data.tables.sheets import Sheet
from fedalign.errors import InputError

_WHOLE = re.compile(r"-?\d+")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE][-+]\d+")
_INFINITE = re.compile(r"[-+]?(inf|Inf|Infinity)")
_FEW_CLASSES, _WELL_FILLED = 20, 10
_REGRESSION_HINT = 'To predict a number, set data.task = "regression"'


def labelled_split(candidates: Iterable[list[Sheet]], column: str, train: Sequence[Sheet]) -> list[Sheet]:
    """The first of `candidates` that has labels, or none. Benchmarks withhold labels as −1, or leave them out."""
    withheld = {None} if "-1" in cells.names(train[0], column, required=False) else {None, "-1"}

    def has_labels(sheet: Sheet) -> bool:
        found = sheet.find(column)
        return bool(found and set(cells.names(sheet, found, required=False)) - withheld)

    return first_labelled(candidates, has_labels)


def targets_of(sheets: Sequence[Sheet], column: str) -> NDArray[np.float64]:
    """The number to predict for each row of `sheets`."""
    parts = [cells.numbers(sheet, sheet.column(column)) for sheet in sheets]
    for sheet, part in zip(sheets, parts, strict=True):
        if part.shape[1] > 1:
            raise InputError(f"{sheet.name}: {column!r} holds lists, and regression predicts one number a row")
        if (missing := np.isnan(part[:, 0])).any():
            cells.refuse_missing(sheet, column, missing)
    return np.concatenate(parts)[:, 0]


def classes_of(
    train: Sequence[Sheet], test: Sequence[Sheet], column: str, known: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """The classes, and the class of each training and test row.

    The classes are the `known` ones, of an earlier run, if those cover the rows. Otherwise they are in the order that
    the file declares, or by value, or in alphabetical order.
    """
    first, sheets = train[0], [*train, *test]
    by_sheet = [_class_names(sheet, sheet.column(column)) for sheet in sheets]
    counts = Counter(name for names in by_sheet[: len(train)] for name in names)
    counts.update(dict.fromkeys((name for names in by_sheet[len(train) :] for name in names), 0))
    declared = _declared(first, column)
    joined = {} if declared else joined_names(counts, f"{first.name}: in {column!r}", first.settings)
    if first.settings.join_names:
        spelling = {plain_name(name): name for name in known}
        joined = {name: to if to in known else spelling.get(plain_name(to), to) for name, to in joined.items()}
    by_sheet = [[joined.get(name, name) for name in names] for names in by_sheet]
    names = [name for names in by_sheet for name in names]
    if set(names) <= set(known):
        return list(known), names
    classes = _ordered(names, first, column)
    _note_lone_class(sheets, by_sheet, Counter(names))
    return [*declared, *(name for name in classes if name not in declared)], names


def _ordered(names: Sequence[str], sheet: Sheet, column: str) -> list[str]:
    classes = sorted(set(names))
    if len(classes) < 2:
        raise InputError(f"{sheet.name}: {column!r} has only one class; a classifier needs at least two")
    are_numbers = all(map(_WHOLE.fullmatch, classes))
    if len(classes) > min(limits.MAX_CLASSES, max(_FEW_CLASSES, len(names) / 2)):
        hint = _REGRESSION_HINT if are_numbers else "Is data.label_column the right column?"
        raise InputError(f"{sheet.name}: {column!r} has {len(classes):,} classes in {len(names):,} rows. {hint}")
    return sorted(classes, key=int if are_numbers else str)


def _note_lone_class(sheets: Sequence[Sheet], by_sheet: Sequence[list[str]], counts: Counter[str]) -> None:
    """A class of one row is likely a slip if the others are well filled, or if it is the only word among numbers."""
    lone = [name for name, count in counts.items() if count == 1]
    words = [name for name in counts if not _WHOLE.fullmatch(name)]
    if lone and (counts.total() >= _WELL_FILLED * len(counts) or words == lone[:1]):
        sheet, names = next(pair for pair in zip(sheets, by_sheet, strict=True) if lone[0] in pair[1])
        warnings.warn(f"{sheet.place(names.index(lone[0]))}: no other row has the class {lone[0]!r}", stacklevel=1)


def _class_names(sheet: Sheet, column: str) -> list[str]:
    names, declared = cells.names(sheet, column), _declared(sheet, column)
    meaning = {str(label): name for label, name in enumerate(declared)}
    for name in dict.fromkeys(names):
        if _INFINITE.fullmatch(name) or (declared and name not in meaning):
            raise InputError(f"{sheet.place(names.index(name))}: {column!r} is {name}, which is no class")
        if _FRACTION.fullmatch(name):
            place = sheet.place(names.index(name))
            raise InputError(f"{place}: {column!r} is {name}, which is no class. {_REGRESSION_HINT}")
    return [meaning[name] for name in names] if declared else names


def _declared(sheet: Sheet, column: str) -> list[str]:
    """The names that a Hugging Face parquet file gives its labels."""
    return list(map(str, sheet.declared.get(column, {}).get("names", [])))
