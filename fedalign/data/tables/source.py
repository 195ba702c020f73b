"""A table of texts or features as a data set, and new rows for a model that was trained on one."""

import hashlib
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.base import squash
from fedalign.config.data import DataSettings
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.columns import CLIENT_COLUMNS, Column, column_of
from fedalign.data.readers.tree import reading
from fedalign.data.tables import cells as _cells
from fedalign.data.tables.features import choose_features, feature_rows, warn_of_lookalikes
from fedalign.data.tables.files import Table, arrow_table, named, read_table_file, read_text
from fedalign.data.tables.labels import class_names_of, labelled_split, ordered_classes, targets_of
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.splits import read_splits
from fedalign.data.text.tokenising import tokenised
from fedalign.errors import InputError


def read_table(root: Path, settings: DataSettings, kept: TableSchema | None = None) -> Stored:
    """The table at `root`. With `kept`, the schema of an earlier run, its features are read as they were there."""
    train, tests = read_splits(root, settings)
    first = train[0]
    usual = "labels" if first.find("labels") and not first.find("label") else "label"
    label = first.column(settings.label_column or usual, "Name the column of labels in data.label_column.")
    texts = [first.column(name, "Check data.text_column.") for name in settings.text_column]
    ignored = [first.column(name, "Check data.ignore_columns.") for name in settings.ignore_columns]
    clients = [found for name in CLIENT_COLUMNS if (found := first.find(name)) not in (None, label, *texts) and found]
    if settings.client_column not in (None, "auto"):
        clients = [first.column(str(settings.client_column), "Check partition.column or data.client_column."), *clients]
    if label in texts:
        raise InputError(f"data.text_column: {label!r} is the column of labels")
    test = labelled_split(tests, label, train)
    if texts:
        schema = TableSchema(text_columns=texts)
    else:
        schema = kept or TableSchema(features=choose_features(train, {label, *clients, *ignored}, settings.decimal))
        _warn_of_new_columns([*train[1:], *test], first)
    # Any column of names may divide the rows among clients.
    categorical = [feature.column for feature in schema.features if feature.categories]
    others = [name for name in (first.columns if texts else categorical + ignored) if name not in (label, *texts)]
    columns = {name: _column(train, test, name) for name in clients + others if not _cells.is_nested(first, name)}
    for name in clients[:1]:
        warn_of_lookalikes(map(str, columns[name].values if name in columns else ()), first, name)
    if settings.client_column and clients:
        for table in train:
            _cells.names(table, table.column(clients[0]))  # refuses a row without a client
    if kept:
        schema = schema.model_copy(update={"target": kept.target})
    if settings.is_regression:
        return stored_rows(train, test, schema, targets_of([*train, *test], label, settings.decimal), columns, settings)
    names = class_names_of([*train, *test], label)
    schema = schema.model_copy(update={"classes": ordered_classes(names, first, label)})
    return stored_rows(train, test, schema, names, columns, settings)


def stored_rows(
    train: Sequence[Table],
    test: Sequence[Table],
    schema: TableSchema,
    answers: Sequence[str] | NDArray[np.float64],
    columns: Mapping[str, Column],
    settings: DataSettings,
) -> Stored:
    """The data set of the `train` and `test` rows. `answers` are their classes or, in regression, their numbers."""
    tables, tokens = [*train, *test], None
    inputs: NDArray[Any]
    if schema.text_columns:
        inputs, tokens, digest = tokenised(_texts(tables, schema), settings)
    else:
        inputs = feature_rows(tables, schema.features, settings.decimal)
        digest = hashlib.sha256(inputs.data).hexdigest()
    label_of = {name: label for label, name in enumerate(schema.classes)}
    labels = np.asarray(answers if settings.is_regression else [label_of[name] for name in answers])
    count = sum(map(len, train))
    if count < 2 and not test:
        raise InputError(f"{train[0].name} has one row, which is too few to train and test on")
    widths = [(feature.width, feature.categories) for feature in schema.features]
    facts = digest, count, widths, schema.classes, schema.mean, schema.std, schema.target
    digest = hashlib.sha256(repr(facts).encode() + labels.tobytes()).hexdigest()
    splits = StoredSplit(inputs[:count], labels[:count]), StoredSplit(inputs[count:], labels[count:]) if test else None
    return Stored(*splits, schema.classes, [], [], digest, columns, tokens, schema)


@dataclass(frozen=True)
class NewRows:
    """Rows to predict for: their `features` as the model gets them, or their one or two columns of `texts`.

    `numbers` are the rows' places in their file.
    """

    features: NDArray[np.float32] | None
    texts: list[list[str]] | None
    numbers: list[int]


def read_new_rows(path: str | os.PathLike[str], schema: TableSchema, settings: DataSettings | None = None) -> NewRows:
    """The rows of the file at `path`, which needs only the columns of `schema`. `settings` say how it is written.

    A .txt file holds a text on each line, unless its first line names the column of texts.
    """
    settings, path = settings or DataSettings(), Path(path)
    if path.suffix.lower() == ".txt" and len(schema.text_columns) == 1:
        with reading(path):
            lines = dict(enumerate(read_text(path, settings.encoding).split("\n"), start=1))
        if not (lines := {number: line for number, line in lines.items() if line.strip()}):
            raise InputError(f"{path} is empty")
        if squash(schema.text_columns[0]) not in map(squash, re.split('[\t,;|"]', lines[min(lines)])):
            return NewRows(None, [list(lines.values())], list(lines))
    return _new_rows(read_table_file(path, settings), schema, settings.decimal)


def new_rows(rows: Any, schema: TableSchema) -> NewRows:
    """`rows` in memory: a data frame, a mapping from columns to values, or an array in the order of the columns."""
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        columns = {str(name): list(rows[name]) for name in rows}
    else:
        cells = np.asarray(rows.tolist() if hasattr(rows, "tolist") else rows, object)
        cells = cells[:, None] if cells.ndim == 1 and schema.text_columns else cells
        widths = dict.fromkeys(schema.text_columns, 1)
        widths |= {feature.column: 1 if feature.categories else feature.width for feature in schema.features}
        if cells.shape[1:] != (sum(widths.values()),):
            raise InputError(f"each row should have {sum(widths.values())} values, and these have shape {cells.shape}")
        parts = np.split(cells, np.cumsum(list(widths.values()))[:-1], axis=1)
        columns = {
            name: (part if widths[name] > 1 else part[:, 0]).tolist() for name, part in zip(widths, parts, strict=True)
        }
    table = arrow_table(columns)
    if not len(table):
        raise InputError("there are no rows to predict for")
    return _new_rows(named(Table("the input", table, np.arange(len(table)), "index {}".format)), schema, ".")


def _new_rows(table: Table, schema: TableSchema, decimal: str) -> NewRows:
    if schema.text_columns:
        return NewRows(None, _texts([table], schema), table.numbers.tolist())
    return NewRows(schema.standardised(feature_rows([table], schema.features, decimal)), None, table.numbers.tolist())


def _texts(tables: Sequence[Table], schema: TableSchema) -> list[list[str]]:
    return [
        [text for table in tables for text in _cells.texts(table, table.column(column, "The model reads it."))]
        for column in schema.text_columns
    ]


def _column(train: Sequence[Table], test: Sequence[Table], name: str) -> Column:
    def values(table: Table) -> list[Any]:
        found = table.find(name)
        return _cells.names(table, found, required=False) if found else [None] * len(table)

    splits = [[value for table in tables for value in values(table)] for tables in (train, test)]
    distinct = {*splits[0], *splits[1]} - {None}
    if all(value.isascii() and value.isdecimal() and value == str(int(value)) for value in distinct):
        splits = [[value and int(value) for value in split] for split in splits]
    return column_of(*splits)


def _warn_of_new_columns(tables: Sequence[Table], first: Table) -> None:
    for table in tables:
        if new := [column for column in table.columns if not first.find(column)]:
            warnings.warn(f"{table.name}: the column {new[0]!r} is not used, since {first.name} lacks it", stacklevel=1)
