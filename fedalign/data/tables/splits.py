"""Find a table's training and test rows: in files named after their split, or by a column called "split"."""

import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedalign.config.data import DataSettings
from fedalign.data.columns import CLIENT_COLUMNS
from fedalign.data.images.folders import TRAIN_NAMES
from fedalign.data.readers.split_names import SPLIT_NAMES, splits_of, whole_shards
from fedalign.data.readers.tree import Node, on_disk
from fedalign.data.tables.cells import names, refuse_row_of_totals
from fedalign.data.tables.sheets import JSON_SUFFIXES, Sheet, read_sheet
from fedalign.errors import InputError

_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES, ".parquet")
# These count only in a folder with no other tables, since notes end in .txt too.
_PLAIN_SUFFIXES = (".data", ".train", ".test", ".dat", ".txt")
_TEST_NAMES = SPLIT_NAMES[len(TRAIN_NAMES) :]
_SHARD_NUMBER = re.compile(r"-[0-9a-f]{16}\b|\d+")
_FILES_HINT = "name the files to read in data.train_files and data.test_files"


def read_splits(
    root: Path, settings: DataSettings, wanted: Collection[str]
) -> tuple[list[Sheet], Iterator[list[Sheet]]]:
    """The training sheets under `root`, and those of each split that could serve for testing, the best first.

    The names of the `wanted` columns tell a header from a title.
    """

    def read(files: list[Node]) -> list[Sheet]:
        sheets = [read_sheet(Path(file.path), settings, wanted) for file in files]
        for sheet in sheets:
            refuse_row_of_totals(sheet)
        return [_with_file_as_client(sheet, root) for sheet in sheets] if files_are_clients else sheets

    train_files, tests = _named_files(root, settings) if settings.train_files else _found_files(on_disk(root))
    if settings.test_files and not settings.train_files:
        raise InputError("data.test_files needs data.train_files beside it")
    files_are_clients = bool(settings.train_files) and len(train_files) > 1
    train = read(train_files)
    if len(train) == 1 and not tests and (parts := _by_split_column(train[0], settings)):
        train = [parts[split] for split in TRAIN_NAMES if split in parts]
        return train, ([parts[split]] for split in _TEST_NAMES if split in parts)
    return train, map(read, tests)


def files_by_split(root: Node, suffixes: tuple[str, ...]) -> tuple[list[Node], list[list[Node]]] | None:
    """The training files, and those of each split that could serve for testing. None if no file has these `suffixes`.

    A lone file is the training split.
    """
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
                f"call them train and test, or for a table {_FILES_HINT}"
            )
    return None


def _found_files(root: Node) -> tuple[list[Node], list[list[Node]]]:
    if found := files_by_split(root, _SUFFIXES) or files_by_split(root, _PLAIN_SUFFIXES):
        return found
    raise InputError(f"data.root: {root} holds no file that ends in {', '.join(_SUFFIXES)}; {_FILES_HINT}")


def _named_files(root: Path, settings: DataSettings) -> tuple[list[Node], list[list[Node]]]:
    """The files that `data.train_files` and `data.test_files` name."""

    def matching(key: str) -> list[Path]:
        files: list[Path] = []
        for pattern in getattr(settings, key):
            if not root.is_dir() or not pattern or Path(pattern).is_absolute():
                raise InputError(f"data.{key} names files inside a folder, so data.root should be that folder")
            found = [root / pattern] if (root / pattern).is_file() else sorted(root.glob(pattern))
            if not (found := [path for path in found if path.is_file() and not path.name.startswith(".")]):
                raise InputError(f"data.{key}: {root} holds no file {pattern!r}")
            files += found
        return list(dict.fromkeys(files))

    train, test = matching("train_files"), matching("test_files")
    if both := {path.resolve() for path in train} & {path.resolve() for path in test}:
        raise InputError(f"{min(both)} is among both data.train_files and data.test_files")
    return list(map(on_disk, train)), [list(map(on_disk, test))] if test else []


def _with_file_as_client(sheet: Sheet, root: Path) -> Sheet:
    """`sheet`, with its file's name as each row's client, unless it has a column of clients."""
    if any(map(sheet.find, CLIENT_COLUMNS)):
        return sheet
    client = pa.repeat(Path(sheet.name).relative_to(root).as_posix(), len(sheet))
    sheet.cells["client"] = pa.chunked_array([client])
    return replace(sheet)  # which looks its columns' names up afresh


def _named_after_splits(folder: Node, suffixes: tuple[str, ...]) -> dict[str, list[Node]]:
    nested = {child.name.lower(): child for child in folder.folders() if child.name.lower() in SPLIT_NAMES}
    found = {split: files for split, child in nested.items() if (files := _ending_in(suffixes, child))}
    loose = _ending_in(suffixes, folder)
    splits = splits_of([file.name for file in loose])
    if not found and not set(splits) & set(TRAIN_NAMES):
        splits = splits_of([_spelled_out(file) for file in loose])
    for split in sorted(set(filter(None, splits))):
        files = [file for file, own in zip(loose, splits, strict=True) if own == split]
        if split in found or len({_SHARD_NUMBER.sub("", file.name) for file in files}) > 1:
            listed = ", ".join(file.path for file in (*found.get(split, ()), *files))
            raise InputError(f"data.root: several files could be the {split} split ({listed}); {_FILES_HINT}")
        found[split] = whole_shards(files)
    return found


def _spelled_out(file: Node) -> str:
    """The name of `file` with its split as a word, for KDDTrain+.txt, and for adult.data beside adult.test."""
    path = Path(file.path)
    if path.suffix == ".data" and path.with_suffix(".test").exists():
        return f"{path.stem}.train"
    return re.sub(r"(?<=[A-Za-z])(?=Train|Test)", "-", file.name)


def _ending_in(suffixes: tuple[str, ...], folder: Node) -> list[Node]:
    return [file for file in folder.files() if file.name.lower().endswith(suffixes)]


def _by_split_column(sheet: Sheet, settings: DataSettings) -> dict[str, Sheet]:
    if not (column := sheet.find("split")) or column in map(sheet.find, settings.ignore_columns):
        return {}
    splits = np.array([str(name).lower() for name in names(sheet, column, required=False)])
    if not np.isin(splits, TRAIN_NAMES).any():
        return {}
    if (unknown := ~np.isin(splits, SPLIT_NAMES)).any():
        raise InputError(f"{sheet.place(int(unknown.argmax()))}: {column!r} should be one of {', '.join(SPLIT_NAMES)}")
    del sheet.cells[column]
    parts = {split: sheet.where(splits == split) for split in SPLIT_NAMES if split in splits}
    if unused := [split for split in _TEST_NAMES if split in parts][1:]:
        warnings.warn(f"{sheet.name}: the {unused[0]} rows are not used; see data.validation", stacklevel=1)
    return parts
