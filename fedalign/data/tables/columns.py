"""Turn a table's columns into feature vectors, and its labels into classes or numbers to predict."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.readers.classes import joined_names, plain_name
from fedalign.data.readers.split_names import first_labelled
from fedalign.data.tables import cells
from fedalign.data.tables.schema import MISSING_CATEGORY, UNKNOWN_CATEGORY, Feature, TableSchema
from fedalign.data.tables.sheets import Sheet
from fedalign.errors import InputError

_INDEX_NAME = re.compile(r"id|idx|index|unnamed: 0|__index_level_\d+__", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:[\W_]id$|^id[\W_])|[a-z]I[dD]$")
# With fewer rows, a measurement could count up by chance.
_FEWEST_COUNTED, _FEWEST_SHUFFLED = 10, 20
_FEW_CATEGORIES, _MOST_CATEGORIES = 5, 1_000
_WHOLE = re.compile(r"-?\d+")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE][-+]\d+")
_INFINITE = re.compile(r"[-+]?(inf|Inf|Infinity)")
_FEW_CLASSES, _WELL_FILLED = 20, 10
_REGRESSION_HINT = 'To predict a number, set data.task = "regression"'


def choose_features(train: Sequence[Sheet], others: Collection[str]) -> list[Feature]:
    """The features of the `train` sheets: every column but the `others`, empty columns, and row numbers."""
    first, features = train[0], []
    kept = {first.column(name, "Check data.keep_columns.") for name in first.settings.keep_columns}
    categorical = {first.column(name, "Check data.category_columns.") for name in first.settings.category_columns}
    if clash := sorted((kept | categorical).intersection(others)):
        raise InputError(f"{clash[0]!r} is the label, the client or ignored, so it cannot be a feature as well")
    columns = [column for column in first.cells if column not in others]
    for column in columns:
        places = [(sheet, sheet.column(column)) for sheet in train]
        is_number = next((kind for place in places if (kind := cells.holds_numbers(*place)) is not None), None)
        if is_number is None:
            warnings.warn(f"{first.name}: {column!r} has no values, and is left out of the features", stacklevel=1)
        elif column not in kept and column not in categorical and _numbers_rows(places, is_number, len(columns) == 1):
            # Files are often sorted by label, and a row's number then gives the label away.
            warnings.warn(
                f"{first.name}: {column!r} numbers the rows, and is left out of the features (data.keep_columns)",
                stacklevel=1,
            )
        elif is_number and column not in categorical:
            parts = [cells.numbers(*place) for place in places]
            has_missing = any(np.isnan(part).any() for part in parts)
            features.append(Feature(column=column, width=parts[0].shape[1], marks_missing=has_missing))
        else:
            features.append(_categorical(places))
    if not features:
        raise InputError(f"{first.name} has no column of features; for texts, set data.text_column")
    return features


def feature_values(sheets: Sequence[Sheet], schema: TableSchema) -> Iterator[NDArray[Any]]:
    """The values of each feature of `schema` in the rows of `sheets`."""
    can_fill = schema.can_fill
    for feature in schema.features:
        parts = [
            _numbers(sheet, feature, can_fill=can_fill) if feature.categories is None else _places(sheet, feature)
            for sheet in sheets
        ]
        yield np.concatenate(parts)


def _numbers_rows(places: Sequence[tuple[Sheet, str]], is_number: bool, is_only_column: bool) -> bool:
    """Whether a column, which is at `places` in the training files, is a row number or another identifier."""
    first, name = places[0]
    if _INDEX_NAME.fullmatch(name):
        return True
    if is_only_column or cells.is_nested(first, name):
        return False
    if _ID_NAME.search(name):
        count = len({cell for place in places for cell in cells.distinct(*place)[0]})
        if count > sum(len(sheet) for sheet, _ in places) / 2 or (is_number and count >= _FEWEST_SHUFFLED):
            return True
    if not is_number:
        return False
    values = np.concatenate([cells.numbers(*place).ravel() for place in places])
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_COUNTED or (values != np.floor(values)).any():
        return False
    steps = np.diff(values)
    # The count may have gaps where rows were removed, start again with each site or class, or be shuffled.
    if (steps > 0).all() or (steps < 0).all() or np.mean(steps == 1) >= 0.9:
        return True
    is_dense_or_rising = len(values) >= 0.8 * np.ptp(values) or np.mean(steps > 0) >= 0.9
    return bool(is_dense_or_rising and len(values) >= _FEWEST_SHUFFLED and len(np.unique(values)) == len(values))


def _categorical(places: Sequence[tuple[Sheet, str]]) -> Feature:
    first, column = places[0]
    counts = Counter(name for place in places for name in cells.names(*place, required=False))
    rows, missing = counts.total(), counts.pop(None, 0)
    if len(counts) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, rows / 2)):
        raise InputError(
            f"{first.name}: {column!r} is not numbers, and has too many values for categories ({len(counts):,} in "
            f"{rows:,} rows, such as {min(counts)[:40]!r}). Name it in data.text_column if it is the text to learn "
            "from, and else in data.ignore_columns"
        )
    names = joined_names(counts, f"{first.name}: in {column!r}", first.settings).values()
    categories = sorted(set(names))
    return Feature(column=column, width=len(categories), categories=categories, marks_missing=bool(missing))


def _numbers(sheet: Sheet, feature: Feature, *, can_fill: bool) -> NDArray[np.float64]:
    column = sheet.column(feature.column, "The model reads it.")
    values = cells.numbers(sheet, column)
    if values.shape[1] != feature.width:
        raise InputError(f"{sheet.place(0)}: {column!r} has {values.shape[1]} values, not {feature.width}")
    if not feature.marks_missing and (missing := np.isnan(values).any(axis=1)).any():
        if not can_fill:
            cells.refuse_missing(sheet, column, missing, ", and the model's run kept no mean to fill it with")
        warnings.warn(
            f"{sheet.place(int(missing.argmax()))}: {column!r} is missing, as in no training row, so "
            f"{missing.sum():,} such row(s) get the training mean",
            stacklevel=1,
        )
    return values


def _places(sheet: Sheet, feature: Feature) -> NDArray[Any]:
    """Each row's place among the categories of `feature`."""
    assert feature.categories
    column = sheet.column(feature.column, "The model reads it.")
    written, rows = cells.distinct(sheet, column)
    cells.refuse_spreadsheet_errors(sheet, column, written, rows)
    exact = {name: place for place, name in enumerate(feature.categories)}
    alike = Counter(map(plain_name, feature.categories))
    loose = {plain_name(name): place for name, place in exact.items() if alike[plain_name(name)] == 1}

    def place_of(cell: str) -> int:
        if (name := cell if cell in exact else cells.spelled(sheet, cell)) is None:
            return MISSING_CATEGORY if feature.marks_missing else UNKNOWN_CATEGORY
        nearest = loose.get(plain_name(name), UNKNOWN_CATEGORY) if sheet.settings.join_names else UNKNOWN_CATEGORY
        return exact.get(name, nearest)

    places = np.array(list(map(place_of, written)), np.int16)[rows]
    if len(unknown := np.flatnonzero(places == UNKNOWN_CATEGORY)):
        warnings.warn(
            f"{sheet.place(unknown[0])}: no training row has {written[rows[unknown[0]]]!r} for {column!r}, so the "
            f"model gets none of its categories for {len(unknown):,} such row(s)",
            stacklevel=1,
        )
    return places


def labelled_split(candidates: Iterable[list[Sheet]], column: str, train: Sequence[Sheet]) -> list[Sheet]:
    """The first of `candidates` that has labels, or none. Benchmarks withhold labels as −1, or leave them out."""

    def labels(sheet: Sheet) -> set[Any]:
        if not (found := sheet.find(column)):
            return set()
        if cells.is_list(lists := sheet.cells[found]):
            return {str(item) for items in lists.to_pylist() for item in items or ()}
        return set(cells.names(sheet, found, required=False))

    withheld = {None} if "-1" in labels(train[0]) else {None, "-1"}
    return first_labelled(candidates, lambda sheet: bool(labels(sheet) - withheld))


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
