"""A table of texts or features as a data set, and new rows for a model that was trained on a table."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedalign.config.base import squash
from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.columns import CLIENT_COLUMNS, CodedColumn, column_of
from fedalign.data.readers.classes import joined_names
from fedalign.data.readers.tree import reading
from fedalign.data.tables import cells
from fedalign.data.tables.columns import choose_features, classes_of, feature_values, labelled_split, targets_of
from fedalign.data.tables.delimited import text_blocks
from fedalign.data.tables.multilabel import labels_in_columns, labels_in_lists
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.sheets import Sheet, arrow_column, named_columns, read_blocks
from fedalign.data.tables.splits import read_splits
from fedalign.data.tables.spool import SpooledDict
from fedalign.data.text.prompts import tokenised_answers
from fedalign.data.text.tokenising import Ids, tokenised
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError

_TEXTS_AT_ONCE = 2**14


def read_table(root: Path, settings: DataSettings, kept: TableSchema | None = None) -> Stored:
    """The table at `root`. With `kept`, the schema of an earlier run, its columns are read as they were in that run."""
    wanted = settings.label_columns or ([settings.label_column] if settings.label_column else ["label", "labels"])
    train, tests = read_splits(root, settings, [*wanted, *settings.text_column])
    first, kind = train[0], "answers" if settings.task == "generation" else "labels"
    labels = [first.column(name, "Check data.label_columns.") for name in settings.label_columns] or [
        first.column(next(filter(first.find, wanted), wanted[0]), f"Name the column of {kind} in data.label_column.")
    ]
    texts = [first.column(name, "Check data.text_column.") for name in settings.text_column]
    ignored = [first.column(name, "Check data.ignore_columns.") for name in settings.ignore_columns]
    clients = [found for name in CLIENT_COLUMNS if (found := first.find(name)) and found not in (*labels, *texts)]
    if settings.client_column not in (None, "auto"):
        clients = [first.column(str(settings.client_column), "Check partition.column or data.client_column."), *clients]
    if both := [name for name in texts if name in labels]:
        raise InputError(f"data.text_column: {both[0]!r} is the column of {kind}")
    test = labelled_split(tests, labels[0], train)
    _check_columns([*train[1:], *test], first, are_all_read=not texts)
    if texts:
        schema = TableSchema(text_columns=texts)
        others = [name for name in first.cells if name not in (*labels, *texts)]
    else:
        schema = kept or TableSchema(features=choose_features(train, {*labels, *clients, *ignored}))
        others = [feature.column for feature in schema.features if feature.categories] + ignored
    # Any column of names may divide the rows among clients.
    plain = [name for name in clients + others if first.find(name) and not cells.is_nested(first, first.column(name))]
    in_use = clients[0] if clients and settings.client_column else None
    columns = {name: _column(train, test, name, names_clients=name == in_use) for name in plain if name not in labels}
    schema = schema.model_copy(update={"target": kept.target if kept else None})
    if settings.is_regression:
        return stored_rows(train, test, schema, targets_of([*train, *test], labels[0]), columns, settings)
    if settings.task == "generation":
        schema = schema.model_copy(update={"answer_column": labels[0], "classes": ["text"]})
        return stored_rows(train, test, schema, np.zeros(sum(map(len, train + test)), np.int64), columns, settings)
    known = kept.classes if kept and not settings.classes else ()
    answers: Sequence[str] | NDArray[Any]
    if settings.label_columns:
        classes, answers = labels_in_columns([*train, *test], labels, known)
    else:
        read = labels_in_lists if settings.task == "multi-label" else classes_of
        classes, answers = read(train, test, labels[0], known)
    return stored_rows(train, test, schema.model_copy(update={"classes": classes}), answers, columns, settings)


def stored_rows(
    train: Sequence[Sheet],
    test: Sequence[Sheet],
    schema: TableSchema,
    answers: Sequence[str] | NDArray[Any],
    columns: Mapping[str, CodedColumn],
    settings: DataSettings,
) -> Stored:
    """The data set of the `train` and `test` rows. `answers` are the names of their classes, or an array to keep."""
    label_of = {name: label for label, name in enumerate(schema.classes)}
    labels = np.asarray(answers if isinstance(answers, np.ndarray) else [label_of[name] for name in answers])
    count, tokens, written = sum(map(len, train)), None, dict[bytes, str]()
    if count < 2 and not test:
        raise InputError(f"{train[0].name} has one row, which is too few to train and test on")
    parts = [(train, slice(count)), (test, slice(count, None))] if test else [(train, slice(count))]
    if schema.text_columns:
        ids, tokens, digest, written = _tokenised([*train, *test], schema, settings)
        splits = [StoredSplit(ids[rows], labels[rows]) for _, rows in parts]
    else:
        limits.check_memory(len(labels) * schema.inputs * np.float32().itemsize, train[0].name)
        splits = [
            StoredSplit.of_features(SpooledDict(enumerate(feature_values(sheets, schema))).values(), labels[rows])
            for sheets, rows in parts
        ]
        pa.default_memory_pool().release_unused()  # what the cells' text took
        content = hashlib.sha256()
        for block in (block for split in splits for block in schema.raw_blocks(split.features)):
            content.update(block.data)
        digest = content.hexdigest()
    widths = [(feature.width, feature.categories) for feature in schema.features]
    facts = digest, count, widths, schema.classes, schema.mean, schema.std, schema.target
    digest = hashlib.sha256(repr(facts).encode() + labels.tobytes()).hexdigest()
    tested = splits[1] if test else None
    return Stored(splits[0], tested, schema.classes, [], [], digest, columns, tokens, schema, written_answers=written)


def _check_columns(sheets: Sequence[Sheet], first: Sheet, *, are_all_read: bool) -> None:
    """Note columns that the `first` training file lacks. With no header, they would shift the others."""
    for sheet in sheets:
        if not sheet.settings.header and sheet.cells.keys() - {"client"} != first.cells.keys() - {"client"}:
            raise InputError(f"{sheet.name} has another number of columns than {first.name}, and no header")
        if are_all_read and (new := [column for column in sheet.cells if not first.find(column)]):
            warnings.warn(f"{sheet.name}: the column {new[0]!r} is not used, since {first.name} lacks it", stacklevel=1)


def _column(train: Sequence[Sheet], test: Sequence[Sheet], name: str, *, names_clients: bool) -> CodedColumn:
    """The values of the column `name`. If it `names_clients`, each training row needs a value."""

    def values(sheet: Sheet, *, required: bool) -> list[Any]:
        found = sheet.column(name) if required else sheet.find(name)
        return cells.names(sheet, found, required=required) if found else [None] * len(sheet)

    splits = [[value for sheet in train for value in values(sheet, required=names_clients)]]
    splits.append([value for sheet in test for value in values(sheet, required=False)])
    if names_clients:
        counts = Counter(filter(None, splits[0] + splits[1]))
        joined = joined_names(counts, f"{train[0].name}: in {name!r}", train[0].settings)
        splits = [list(map(joined.get, split)) for split in splits]
    distinct = {*splits[0], *splits[1]} - {None}
    if all(re.fullmatch(r"0|[1-9][0-9]{0,99}", value) for value in distinct):
        splits = [[value and int(value) for value in split] for split in splits]
    return column_of(*splits)


@dataclass(frozen=True)
class NewRows:
    """Rows to predict for: their `features` as the model gets them, or their one or two columns of `texts`.

    `numbers` are the rows' places in their file.
    """

    features: NDArray[np.float32] | None
    texts: list[list[str]] | None
    numbers: list[int]


def read_new_rows(path: Path, schema: TableSchema, settings: DataSettings) -> Iterator[NewRows]:
    """The rows of the file at `path`, a block at a time. It needs only the columns of `schema`.

    A .txt file holds a text on each line, unless its first line names the column of texts.
    """
    wanted = schema.text_columns or [feature.column for feature in schema.features]
    is_txt = path.suffix.lower() == ".txt" and len(schema.text_columns) == 1
    if is_txt and not _names_column(path, wanted[0], settings.encoding):
        sheets = _lines(path, wanted[0], settings.encoding)
    else:
        sheets = (_with_columns_in_place(sheet, wanted) for sheet in read_blocks(path, settings, wanted))
    return (rows for sheet in sheets for rows in _new_rows(sheet, schema))


def new_rows(rows: Any, schema: TableSchema, settings: DataSettings) -> Iterator[NewRows]:
    """`rows` in memory: a data frame, a mapping from columns to values, or an array in the order of the columns."""
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        columns = {str(name): list(rows[name]) for name in rows}
    else:
        array = np.asarray(rows.tolist() if hasattr(rows, "tolist") else rows, object)
        array = array[:, None] if array.ndim == 1 and schema.text_columns else array
        widths = dict.fromkeys(schema.text_columns, 1)
        widths |= {feature.column: 1 if feature.categories else feature.width for feature in schema.features}
        if array.shape[1:] != (sum(widths.values()),):
            raise InputError(f"each row should have {sum(widths.values())} values, and these have shape {array.shape}")
        parts = np.split(array, np.cumsum(list(widths.values()))[:-1], axis=1)
        columns = {
            name: (part if widths[name] > 1 else part[:, 0]).tolist() for name, part in zip(widths, parts, strict=True)
        }
    lengths = set(map(len, columns.values()))
    if len(lengths) != 1 or not (count := lengths.pop()):
        raise InputError("the input should have at least one row, and equally many values in each column")
    named = named_columns(list(columns), list(map(arrow_column, columns.values())), "the input")
    notation = DataSettings(missing=settings.missing, join_names=settings.join_names, thousands="")
    return _new_rows(Sheet("the input", named, np.arange(count), "index {}".format, notation), schema)


def _new_rows(sheet: Sheet, schema: TableSchema) -> Iterator[NewRows]:
    if schema.text_columns:
        columns = _texts([sheet], schema)
        for rows in (slice(start, start + _TEXTS_AT_ONCE) for start in range(0, len(sheet), _TEXTS_AT_ONCE)):
            yield NewRows(None, [texts[rows] for texts in columns], sheet.numbers[rows].tolist())
        return
    start = 0
    for block in schema.input_blocks(list(feature_values([sheet], schema))):
        yield NewRows(block, None, sheet.numbers[start : start + len(block)].tolist())
        start += len(block)


def _with_columns_in_place(sheet: Sheet, wanted: Sequence[str]) -> Sheet:
    """Return `sheet`, unless it has no header and may lack a column, such as the label, before the `wanted` ones."""
    if not sheet.settings.header and set(wanted) != set(map(str, range(len(wanted)))):
        for name in (*wanted, *sheet.settings.ignore_columns, sheet.settings.label_column or "0"):
            sheet.column(name, "Give it all the training file's columns, even if some are empty.")
    return sheet


def _names_column(path: Path, column: str, encoding: str) -> bool:
    """Whether the first line of the file at `path` is a header with this `column`."""
    with reading(path):
        first = next(text_blocks(path, encoding), "").lstrip().partition("\n")[0]
    return squash(column) in map(squash, re.split('[\t,;|"]', first))


def _lines(path: Path, column: str, encoding: str) -> Iterator[Sheet]:
    """The lines of the file at `path` that are not blank, as a `column` of texts."""
    start, is_empty = 1, True
    with reading(path):
        for block in text_blocks(path, encoding):
            if lines := {number: line for number, line in enumerate(block.split("\n"), start) if line.strip()}:
                is_empty = False
                yield Sheet(str(path), {column: arrow_column(list(lines.values()))}, np.array(list(lines)))
            start += block.count("\n")
    if is_empty:
        raise InputError(f"{path} is empty")


def _texts(sheets: Sequence[Sheet], schema: TableSchema) -> list[list[str]]:
    def read(sheet: Sheet, column: str) -> list[str]:
        is_optional = schema.answer_column is not None and column != schema.text_columns[0]
        return cells.texts(sheet, sheet.column(column, "The model reads it."), required=not is_optional)

    return [[text for sheet in sheets for text in read(sheet, column)] for column in schema.text_columns]


def _tokenised(
    sheets: Sequence[Sheet], schema: TableSchema, settings: DataSettings
) -> tuple[Ids, Tokens, str, dict[bytes, str]]:
    """The texts in `sheets`, or the prompts and answers, in the form that `tokenised_answers` gives."""
    if (column := schema.answer_column) is None:
        return *tokenised(_texts(sheets, schema), settings), {}
    answers = [text for sheet in sheets for text in cells.texts(sheet, sheet.column(column))]
    places = [(sheet, row) for sheet in sheets for row in range(len(sheet))]
    return tokenised_answers(_texts(sheets, schema), answers, lambda row: Sheet.place(*places[row]), settings)
