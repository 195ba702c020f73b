"""LEAF's JSON files (Caldas et al., arXiv 1812.01097), in which each user is a client."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.cache import Stored, open_cached
from fedalign.data.columns import column_of
from fedalign.data.readers.base import Chunk, Decoded, Source
from fedalign.data.readers.classes import clean_name
from fedalign.data.readers.tree import Node, on_disk, reading
from fedalign.data.tables import cells as _cells
from fedalign.data.tables.features import choose_features
from fedalign.data.tables.files import Table, arrow_table
from fedalign.data.tables.labels import class_names_of, ordered_classes, targets_of
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.source import stored_rows
from fedalign.data.tables.splits import files_by_split
from fedalign.errors import InputError

_FEMNIST_SIDE = 28
# Python's numbers take that much more memory than JSON's.
_COPIES = 8


@dataclass(frozen=True)
class _File:
    """A file's examples, in the columns "x" and "y", and the user of each."""

    table: Table
    users: list[str]


def read_leaf(root: Path, settings: DataSettings, kept: TableSchema | None = None) -> Stored:
    """The LEAF data set at `root`: images, texts or vectors. `kept` is as in `read_table`."""
    train_files, test_files = _find(on_disk(root))
    if settings.text_column not in ([], ["x"]):
        raise InputError('data.text_column: the texts of LEAF are called "x"')
    first = _read(train_files[0])
    is_text = isinstance(first.table.cells["x"][0].as_py(), str)
    if settings.text_column and not is_text:
        raise InputError(f"data.text_column: {first.table.name} holds no texts")
    if not is_text and not settings.is_regression and _are_images(first.table):
        return open_cached(_images(root, train_files, test_files, settings), settings.resize)
    files = [first, *map(_read, train_files[1:])], list(map(_read, test_files))
    train, test = ([file.table for file in split] for split in files)
    columns = {"client": column_of(*([user for file in split for user in file.users] for split in files))}
    if is_text:
        schema = TableSchema(text_columns=["x"], target=kept.target if kept else None)
    else:
        schema = kept or TableSchema(features=choose_features(train, {"y"}, "."))
    if settings.is_regression:
        return stored_rows(train, test, schema, targets_of(train + test, "y", "."), columns, settings)
    # In Shakespeare the label is the next character, which may be a space or a question mark.
    names = [label for table in train + test for label in table.cells["y"].to_pylist()]
    if all(isinstance(name, str) and len(name) == 1 for name in names):
        classes = sorted(set(names))
    else:
        classes = ordered_classes(names := class_names_of(train + test, "y"), train[0], "y")
    return stored_rows(train, test, schema.model_copy(update={"classes": classes}), names, columns, settings)


def _find(root: Node) -> tuple[list[Node], list[Node]]:
    """LEAF writes data/train and data/test, and before its split is made, data/all_data."""
    inner = root.children.get("data", root)
    whole = inner.children.get("all_data", inner)
    files = [file for file in whole.files() if file.name.endswith(".json")]
    if files and whole.name == "all_data" and "train" not in inner.children:
        return files, []
    train, tests = files_by_split(root, (".json",))
    return train, next(iter(tests), [])


def _read(file: Node) -> _File:
    with reading(file):
        limits.check_memory(_COPIES * file.size(), file)
        content = json.loads(file.read())
    if not isinstance(content, dict) or not isinstance(by_user := content.get("user_data"), dict):
        raise InputError(f'{file} is not one of LEAF\'s files, which have "users", "num_samples" and "user_data"')
    by_user = {clean_name(user): examples for user, examples in by_user.items()}
    listed = [clean_name(str(user)) for user in content.get("users", by_user)]
    if odd := sorted({*listed} ^ {*by_user}):
        raise InputError(f'{file}: user {odd[0]!r} is in only one of "users" and "user_data"')
    stated = dict(zip(listed, content.get("num_samples", ()), strict=False))
    for user, examples in by_user.items():
        if not isinstance(examples, dict) or not all(isinstance(examples.get(key), list) for key in "xy"):
            raise InputError(f'{file}: user {user!r} should have a list "x" and a list "y"')
        inputs, labels = len(examples["x"]), len(examples["y"])
        if inputs != labels or str(stated.get(user, labels)) not in (str(labels), f"{labels}.0"):
            said = f", and num_samples says {stated[user]}" if user in stated else ""
            raise InputError(f"{file}: user {user!r} has {inputs} inputs and {labels} labels{said}")
    names = sorted(by_user)
    users = [user for user in names for _ in by_user[user]["y"]]
    if not users:
        raise InputError(f"{file} holds no examples")
    cells = {"x": [_input(one, file) for user in names for one in by_user[user]["x"]]}
    cells["y"] = [label for user in names for label in by_user[user]["y"]]
    starts = [0, *accumulate(len(by_user[user]["y"]) for user in names)]

    def describe(number: int) -> str:
        return f"user {users[number]!r}, example {number - starts[bisect_right(starts, number) - 1] + 1}"

    with reading(file):
        return _File(Table(str(file), arrow_table(cells), np.arange(len(users)), describe), users)


def _input(example: Any, file: Node) -> Any:
    # Sent140 gives a tweet's id, date, query, author and text.
    if isinstance(example, list) and len(example) == 5 and all(isinstance(part, str) for part in example):
        return example[-1]
    is_name = isinstance(example, str) and example.lower().endswith((".jpg", ".png")) and " " not in example
    if is_name or (isinstance(example, list) and example and isinstance(example[0], list)):
        raise InputError(f"{file}: an example should be a text or a list of numbers; CelebA and Reddit are not read")
    return example


def _are_images(table: Table) -> bool:
    """FEMNIST's examples are 784 pixels from 0 to 1."""
    values = _cells.numbers(table, "x", ".")
    return values.shape[1] == _FEMNIST_SIDE**2 and values.min() >= 0 and values.max() <= 1


def _images(root: Path, train: Sequence[Node], test: Sequence[Node], settings: DataSettings) -> Source:
    """FEMNIST takes gigabytes as JSON, so it is decoded into the cache, a file at a time."""

    def chunks(files: Sequence[Node], users: list[str]) -> Iterator[Chunk]:
        for file in map(_read, files):
            if not _are_images(file.table):
                raise InputError(f"{file.table.name} holds no images, though {train[0]} does")
            users += file.users
            images = _cells.numbers(file.table, "x", ".").reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE, 1)
            yield Chunk(images.astype(np.float32), targets_of([file.table], "y", "."), file.table.name)

    def read(_: object) -> Decoded:
        users: tuple[list[str], list[str]] = [], []
        return Decoded(
            None, chunks(train, users[0]), chunks(test, users[1]) if test else None, columns={"client": users}
        )

    paths = [file.path for file in (*train, *test)]
    return Source("leaf", str(root), str(root), paths, read, interpolation=settings.interpolation or "bilinear")
