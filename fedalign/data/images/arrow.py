"""Images and labels in the columns of Arrow tables and parquet files, as the Hugging Face Hub keeps them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedalign.data.columns import declared_features
from fedalign.data.images.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.base import Decoded, Found, Wanted
from fedalign.data.readers.classes import default_classes, label_classes, match_classes
from fedalign.data.readers.split_names import first_labelled, splits_of, whole_shards
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("fine_label", "label", "labels")
ROWS_AT_ONCE = 256
_IDS = re.compile(r"((client|user|writer|hsf|image)_)?id|client|__.*")
# Columns that hold one name or whole number a row, by which examples may be divided.
_PLAIN_TYPES = re.compile(r"(dictionary<values=)?(u?int\d+|bool|(large_)?string(_view)?)(, .*)?")


@dataclass(frozen=True, eq=False)
class Shard:
    """A table: its `name` in messages, its Arrow `schema`, and a function that gives a column's `cells`."""

    name: str
    schema: Any
    cells: Callable[[str], Iterator[Any]]

    def __str__(self) -> str:
        return self.name

    @property
    def features(self) -> Mapping[str, Any]:
        with reading(self):
            return declared_features(self.schema)

    @property
    def plain_columns(self) -> list[str]:
        return [field.name for field in self.schema if _PLAIN_TYPES.fullmatch(str(field.type))]


def read_shards(train: list[Shard], tests: list[Callable[[], list[Shard]]], wanted: Wanted) -> Decoded:
    """Decode the images in `train`. The test split is the first of `tests` that has labels, if any has."""
    from fedalign.data.images.pictures import Encoded, choose_shape, decode

    test = _test_split(tests, _label_column(train[0], wanted), wanted.num_classes is not None)
    labels = {shard: _labels(shard, _label_column(shard, wanted)) for shard in train + test}
    classes, labels_of = _numbering(labels, train, wanted)

    def encoded(shards: list[Shard]) -> Iterator[Encoded]:
        for shard in shards:
            label_of, cells = labels_of.get(shard), shard.cells(_image_column(shard, wanted))
            for row, (cell, label) in enumerate(zip(cells, labels[shard], strict=True)):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise InputError(f"{shard}, row {row}: the image's bytes are not in the file")
                if label_of is not None and label not in label_of:
                    raise InputError(f"{shard}, row {row}: label {label!r} is not one of the training split's classes")
                yield content, label if label_of is None else label_of[label], f"{shard}, row {row}"

    shape = choose_shape(encoded(train), wanted)
    splits = decode(encoded(train), shape, wanted), decode(encoded(test), shape, wanted) if test else None
    columns = {name: (_column(train, name), _column(test, name)) for name in train[0].plain_columns}
    return Decoded(classes, *splits, sum(map(len, labels.values())), columns)


def _column(shards: list[Shard], name: str) -> list[Any]:
    """The cells of the column `name`, with None for each row of a shard that lacks the column."""

    def cells(shard: Shard) -> Iterator[Any]:
        return shard.cells(name) if name in shard.schema.names else (None for _ in shard.cells(shard.schema.names[-1]))

    return [cell for shard in shards for cell in cells(shard)]


def _test_split(tests: list[Callable[[], list[Shard]]], column: str, is_published: bool) -> list[Shard]:
    """The first labelled split. The Hub withholds a split's labels as −1, as nulls, or by leaving the column out."""

    def is_labelled(shard: Shard) -> bool:
        found = next((name for name in (column, *LABEL_COLUMNS) if name in shard.schema.names), None)
        return found is not None and any(label not in (-1, None) for label in shard.cells(found))

    labelled = first_labelled((test() for test in tests), is_labelled)
    return labelled or (tests[0]() if tests and is_published else [])


def _numbering(
    labels: dict[Shard, list[Any]], train: list[Shard], wanted: Wanted
) -> tuple[list[str] | None, dict[Shard, dict[Any, int]]]:
    """The classes, and what each shard's labels stand for, unless they are plain numbers."""

    def listed_in(shard: Shard) -> list[str]:
        return [str(name) for name in shard.features.get(_label_column(shard, wanted), {}).get("names", [])]

    listed = listed_in(train[0])
    names = listed or sorted({label for shard in train for label in labels[shard] if isinstance(label, str)})
    if not names:
        return default_classes(wanted), {}
    classes, renumbered = label_classes(names, wanted, train[0], numbered=bool(listed))
    known, labels_of = list(names), {}
    for shard, found in labels.items():
        own = (listed_in(shard) or listed) if not all(isinstance(label, str) for label in found) else []
        if wanted.num_classes is None:
            known += sorted({label for label in found if isinstance(label, str)} - set(known))
        places: dict[Any, int] = {name: place for place, name in enumerate(known)}
        places |= match_classes(own, set(found), known, shard) if own else {}
        labels_of[shard] = {label: renumbered[at] if at < len(names) else at for label, at in places.items()}
    return classes + known[len(names) :], labels_of


def _labels(shard: Shard, column: str) -> list[Any]:
    labels = list(shard.cells(column))
    for row, label in enumerate(labels):
        if not isinstance(label, int | float | str) or label == -1:
            raise InputError(f"{shard}, row {row}: the label should be one class's number or name, not {label!r}")
    return labels


def _image_column(shard: Shard, wanted: Wanted) -> str:
    others = [field.name for field in shard.schema if "binary" in str(field.type)]
    return _choose(shard, "image", wanted.image_column, IMAGE_COLUMNS, others)


def _label_column(shard: Shard, wanted: Wanted) -> str:
    declared = [name for name, feature in shard.features.items() if "names" in feature and name in shard.schema.names]
    # Any other column could be the label, so one is guessed only if it has no rival.
    rivals = [one.name for one in shard.schema if "binary" not in str(one.type) and not _IDS.fullmatch(one.name)]
    only = rivals if set(rivals) <= set(shard.plain_columns) else []
    return _choose(shard, "label", wanted.label_column, LABEL_COLUMNS, declared or only)


def _choose(shard: Shard, kind: str, named: str | None, usual: Sequence[str], others: Sequence[str]) -> str:
    """The column that is `named`, else the first `usual` one, else the only one of `others`."""
    choices = [named] if named else [*usual, *(others if len(others) == 1 else [])]
    if found := next((name for name in choices if name in shard.schema.names), None):
        return found
    raise InputError(
        f"{shard} has no column named {named or ' or '.join(usual)}; it has {', '.join(shard.schema.names)}. "
        f"Name the right one in data.{kind}_column"
    )


def parquet_files(folder: Node, wanted: Wanted) -> Found | None:
    """The layout of parquet files that are named after their splits, as on the Hugging Face Hub."""
    trains, tests = _parquet_splits(folder, TRAIN_NAMES), _parquet_splits(folder, TEST_NAMES)
    if not trains and not tests:
        return None
    # A published data set's test split is part of what its name promises.
    if not trains or (not tests and wanted.name != "folder"):
        raise InputError(f"{folder} has parquet files, but none of a {'test' if trains else 'train'} split")
    files = [file for shards in (whole_shards(trains[0]), *map(whole_shards, tests[:1]), *tests[1:]) for file in shards]
    return Found(
        files,
        lambda: read_shards(_parquet_shards(trains[0]), [partial(_parquet_shards, test) for test in tests], wanted),
    )


def _parquet_splits(folder: Node, split_names: Sequence[str]) -> list[list[Node]]:
    """The shards of each of these splits that is there."""
    splits, files = [], _parquet_in(folder)
    own = dict(zip(files, splits_of([file.name for file in files]), strict=True))
    for split in split_names:
        named = [file for file in files if own[file] == split]
        splits.append(named + (_parquet_in(folder.children[split]) if split in folder.children else []))
    return [shards for shards in splits if shards]


def _parquet_in(folder: Node) -> list[Node]:
    return [file for file in folder.files() if file.name.lower().endswith(".parquet")]


def _parquet_shards(files: list[Node]) -> list[Shard]:
    from pyarrow.parquet import read_schema

    shards = []
    for file in whole_shards(files):
        with reading(file), file.open() as stream:
            shards.append(Shard(str(file), read_schema(stream), partial(_parquet_cells, file)))
    return shards


def _parquet_cells(file: Node, column: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with reading(file), file.open() as stream:
        for batch in ParquetFile(stream).iter_batches(ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()
