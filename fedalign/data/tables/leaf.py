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
from fedalign.data.tables import cells
from fedalign.data.tables.columns import choose_features, classes_of, targets_of
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.sheets import Sheet, arrow_column
from fedalign.data.tables.source import stored_rows
from fedalign.data.tables.splits import files_by_split
from fedalign.errors import InputError

_FEMNIST_SIDE = 28
# Python's numbers take that much more memory than JSON's.
_COPIES = 8
# LEAF's scripts write each of these folders from the next.
_UNSPLIT_FOLDERS = ("rem_user_data", "sampled_data", "all_data")


@dataclass(frozen=True)
class _File:
    """A file's examples, in the columns "x" and "y", and the user of each example."""

    sheet: Sheet
    users: list[str]


def read_leaf(root: Path, settings: DataSettings, kept: TableSchema | None = None) -> Stored:
    """The LEAF data set at `root`: images, texts or vectors. `kept` is as in `read_table`."""
    train_files, test_files = _find(on_disk(root))
    if settings.text_column not in ([], ["x"]):
        raise InputError('data.text_column: the texts of LEAF are called "x"')
    training = _with_examples(train_files)
    if (first := next(training, None)) is None:
        raise InputError(f"data.root: the training files in {root} hold no examples")
    is_text = isinstance(first.sheet.cells["x"][0].as_py(), str)
    if settings.text_column and not is_text:
        raise InputError(f"data.text_column: {first.sheet.name} holds no texts")
    if not is_text and not settings.is_regression and _are_images(first.sheet):
        return open_cached(_images(root, train_files, test_files), settings)
    files = [first, *training], list(_with_examples(test_files))
    train, test = ([file.sheet for file in split] for split in files)
    columns = {"client": column_of(*([user for file in split for user in file.users] for split in files))}
    if is_text:
        schema = TableSchema(text_columns=["x"], target=kept.target if kept else None)
    else:
        schema = kept or TableSchema(features=choose_features(train, {"y"}))
    if settings.is_regression:
        return stored_rows(train, test, schema, targets_of(train + test, "y"), columns, settings)
    # In Shakespeare the label is the next character, which may be a space or a question mark.
    names = [label for sheet in train + test for label in sheet.cells["y"].to_pylist()]
    if all(isinstance(name, str) and len(name) == 1 for name in names):
        classes = sorted(set(names))
    else:
        classes, names = classes_of(train, test, "y")
    return stored_rows(train, test, schema.model_copy(update={"classes": classes}), names, columns, settings)


def _find(root: Node) -> tuple[list[Node], list[Node]]:
    """The training and test files in data/train and data/test or, with no split, the files that LEAF wrote last."""
    inner = root.children.get("data", root)
    folders = [inner.children[name] for name in _UNSPLIT_FOLDERS if name in inner.children]
    if "train" not in inner.children:
        for folder in [inner] if inner.name in _UNSPLIT_FOLDERS else folders:
            if files := [file for file in folder.files() if file.name.endswith(".json")]:
                return files, []
    if not (found := files_by_split(root, (".json",))):
        raise InputError(f"data.root: {root} holds none of LEAF's JSON files")
    return found[0], next(iter(found[1]), [])


def _with_examples(files: Sequence[Node]) -> Iterator[_File]:
    """Read `files` one by one. LEAF writes a file even when its options have left no user in it."""
    return (file for file in map(_read, files) if file.users)


def _read(file: Node) -> _File:
    """The examples in `file`. Its "num_samples" is not checked, since LEAF overstates Shakespeare's test examples."""
    with reading(file):
        limits.check_memory(_COPIES * file.size(), file)
        content = json.loads(file.read())
    if not isinstance(content, dict) or not isinstance(by_user := content.get("user_data"), dict):
        raise InputError(f'{file} is not one of LEAF\'s files, which have "users", "num_samples" and "user_data"')
    by_user = {clean_name(user): examples for user, examples in by_user.items()}
    listed = [clean_name(str(user)) for user in content.get("users", by_user)]
    if odd := sorted({*listed} ^ {*by_user}):
        raise InputError(f'{file}: user {odd[0]!r} is in only one of "users" and "user_data"')
    for user, examples in by_user.items():
        if not isinstance(examples, dict) or not all(isinstance(examples.get(key), list) for key in "xy"):
            raise InputError(f'{file}: user {user!r} should have a list "x" and a list "y"')
        if len(examples["x"]) != len(examples["y"]):
            raise InputError(f"{file}: user {user!r} has {len(examples['x'])} inputs and {len(examples['y'])} labels")
    names = sorted(by_user)
    users = [user for user in names for _ in by_user[user]["y"]]
    starts = [0, *accumulate(len(by_user[user]["y"]) for user in names)]

    def describe(number: int) -> str:
        return f"user {users[number]!r}, example {number - starts[bisect_right(starts, number) - 1] + 1}"

    with reading(file):
        inputs = arrow_column([_input(example, file) for user in names for example in by_user[user]["x"]])
        labels = arrow_column([label for user in names for label in by_user[user]["y"]])
    return _File(Sheet(str(file), {"x": inputs, "y": labels}, np.arange(len(users)), describe), users)


def _input(example: Any, file: Node) -> Any:
    # Sent140 gives a tweet's id, date, query, author and text, and then the file that it came from.
    if isinstance(example, list) and len(example) in (5, 6) and all(isinstance(part, str) for part in example):
        return example[4]
    is_name = isinstance(example, str) and example.lower().endswith((".jpg", ".png")) and " " not in example
    if is_name or (isinstance(example, list) and example and isinstance(example[0], list)):
        raise InputError(f"{file}: an example should be a text or a list of numbers; CelebA and Reddit are not read")
    return example


def _are_images(sheet: Sheet) -> bool:
    """Whether the examples are FEMNIST's 784 pixels from 0 to 1."""
    values = cells.numbers(sheet, "x")
    return values.shape[1] == _FEMNIST_SIDE**2 and not ((values < 0) | (values > 1)).any()


def _images(root: Path, train: Sequence[Node], test: Sequence[Node]) -> Source:
    """FEMNIST takes gigabytes as JSON, so it is decoded into the cache, a file at a time."""

    def chunks(files: Sequence[Node], users: list[str]) -> Iterator[Chunk]:
        for file in _with_examples(files):
            if not _are_images(file.sheet):
                raise InputError(f"{file.sheet.name} holds no images, though other files in {root} do")
            users += file.users
            images = cells.numbers(file.sheet, "x").reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE, 1)
            yield Chunk(images.astype(np.float32), targets_of([file.sheet], "y"), file.sheet.name)

    def read(_: object) -> Decoded:
        users: tuple[list[str], list[str]] = [], []
        test_chunks = chunks(test, users[1]) if test else None
        return Decoded(None, chunks(train, users[0]), test_chunks, columns={"client": users})

    paths = [file.path for file in (*train, *test)]
    return Source("leaf", str(root), str(root), paths, read)
