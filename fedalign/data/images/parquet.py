"""Find parquet files as the Hugging Face Hub names them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fedalign.data.images.arrow import IMAGE_COLUMNS as IMAGE_COLUMNS
from fedalign.data.images.arrow import LABEL_COLUMNS as LABEL_COLUMNS
from fedalign.data.images.arrow import ROWS_AT_ONCE, Shard, read_tables
from fedalign.data.images.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.base import Found, Wanted
from fedalign.data.readers.split_names import splits_of, whole_shards
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError


def parquet_files(folder: Node, wanted: Wanted) -> Found | None:
    trains, tests = _splits(folder, TRAIN_NAMES), _splits(folder, TEST_NAMES)
    if not trains and not tests:
        return None
    # A published data set's test split is part of what its name promises.
    if not trains or (not tests and wanted.name != "folder"):
        raise InputError(f"{folder} has parquet files, but none of a {'test' if trains else 'train'} split")
    files = [file for shards in (whole_shards(trains[0]), *map(whole_shards, tests[:1]), *tests[1:]) for file in shards]
    return Found(files, lambda: read_tables(_opened(trains[0]), [partial(_opened, test) for test in tests], wanted))


def _splits(folder: Node, split_names: Sequence[str]) -> list[list[Node]]:
    """The shards of each of these splits that is there."""
    splits, files = [], _parquet_in(folder)
    own = dict(zip(files, splits_of([file.name for file in files]), strict=True))
    for split in split_names:
        named = [file for file in files if own[file] == split]
        splits.append(named + (_parquet_in(folder.children[split]) if split in folder.children else []))
    return [shards for shards in splits if shards]


def _parquet_in(folder: Node) -> list[Node]:
    return [file for file in folder.files() if file.name.lower().endswith(".parquet")]


def _opened(files: list[Node]) -> list[Shard]:
    from pyarrow.parquet import read_schema

    shards = []
    for file in whole_shards(files):
        with reading(file), file.open() as stream:
            shards.append(Shard(str(file), read_schema(stream), partial(_cells, file)))
    return shards


def _cells(file: Node, column: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with reading(file), file.open() as stream:
        for batch in ParquetFile(stream).iter_batches(ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()
