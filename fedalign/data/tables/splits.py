"""Find a table's training and test rows: in files named after their split, or by a column called "split"."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedalign.config.data import DataSettings
from fedalign.data.images.folders import TRAIN_NAMES
from fedalign.data.readers.split_names import SPLIT_NAMES, splits_of, whole_shards
from fedalign.data.readers.tree import Node, on_disk
from fedalign.data.tables.cells import names
from fedalign.data.tables.files import SUFFIXES, Table, read_table_file
from fedalign.errors import InputError

_TEST_NAMES = SPLIT_NAMES[len(TRAIN_NAMES) :]
_SHARD_NUMBER = re.compile(r"-[0-9a-f]{16}\b|\d+")


def read_splits(root: Path, settings: DataSettings) -> tuple[list[Table], Iterator[list[Table]]]:
    """The training tables under `root`, and those of each split that could serve for testing, the best first."""

    def read(files: list[Node]) -> list[Table]:
        return [read_table_file(Path(file.path), settings) for file in files]

    train_files, tests = files_by_split(on_disk(root), SUFFIXES)
    train = read(train_files)
    if len(train) == 1 and not tests and (parts := _by_split_column(train[0], settings)):
        train = [parts[split] for split in TRAIN_NAMES if split in parts]
        return train, ([parts[split]] for split in _TEST_NAMES if split in parts)
    return train, map(read, tests)


def files_by_split(root: Node, suffixes: tuple[str, ...]) -> tuple[list[Node], list[list[Node]]]:
    """The training files, and those of each split that could serve for testing. A lone file is the training split."""
    if not root.is_folder:
        return [root], []
    for folder in (root, *(child for child in root.folders() if child.name == "data")):
        loose, found = _ending_in(suffixes, folder), _named_after_splits(folder, suffixes)
        if trains := [found[split] for split in TRAIN_NAMES if split in found]:
            return trains[0], [found[split] for split in _TEST_NAMES if split in found]
        if len(loose) == 1 and all(files == loose for files in found.values()):
            return loose, []
        if loose or found:
            raise InputError(
                f"data.root: none of the files in {folder} is named after the train split; set data.root to one file, "
                "or call them train and test"
            )
    raise InputError(f"data.root: {root} holds no file that ends in {' or '.join(suffixes)}")


def _named_after_splits(folder: Node, suffixes: tuple[str, ...]) -> dict[str, list[Node]]:
    nested = {child.name.lower(): child for child in folder.folders() if child.name.lower() in SPLIT_NAMES}
    found = {split: files for split, child in nested.items() if (files := _ending_in(suffixes, child))}
    loose = _ending_in(suffixes, folder)
    splits = splits_of([file.name for file in loose])
    for split in sorted(set(filter(None, splits))):
        files = [file for file, own in zip(loose, splits, strict=True) if own == split]
        if split in found or len({_SHARD_NUMBER.sub("", file.name) for file in files}) > 1:
            listed = ", ".join(file.path for file in (*found.get(split, ()), *files))
            raise InputError(f"data.root: several files could be the {split} split ({listed}); keep only one there")
        found[split] = whole_shards(files)
    return found


def _ending_in(suffixes: tuple[str, ...], folder: Node) -> list[Node]:
    return [file for file in folder.files() if file.name.lower().endswith(suffixes)]


def _by_split_column(table: Table, settings: DataSettings) -> dict[str, Table]:
    if not (column := table.find("split")) or column in map(table.find, settings.ignore_columns):
        return {}
    splits = np.array([str(name).lower() for name in names(table, column, required=False)])
    if not np.isin(splits, TRAIN_NAMES).any():
        return {}
    if (unknown := ~np.isin(splits, SPLIT_NAMES)).any():
        raise InputError(f"{table.place(int(unknown.argmax()))}: {column!r} should be one of {', '.join(SPLIT_NAMES)}")
    table = replace(table, cells=table.cells.drop_columns(column))
    parts = {split: table.where(splits == split) for split in SPLIT_NAMES if split in splits}
    if unused := [split for split in _TEST_NAMES if split in parts][1:]:
        warnings.warn(f"{table.name}: the {unused[0]} rows are not used; see data.validation", stacklevel=1)
    return parts
