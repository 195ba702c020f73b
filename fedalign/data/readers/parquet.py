"""Image classification data as the Hugging Face Hub stores it."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from fedalign.data.readers.base import Decoded, Found, Wanted
from fedalign.data.readers.classes import default_classes, label_classes, match_classes
from fedalign.data.readers.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("fine_label", "label", "labels")
ROWS_AT_ONCE = 256


def parquet_files(folder: Node, wanted: Wanted) -> Found | None:
    trains, tests = _splits(folder, TRAIN_NAMES), _splits(folder, TEST_NAMES)
    if not trains and not tests:
        return None
    if not trains or not tests:
        raise InputError(f"{folder} has parquet files, but none of a {'test' if trains else 'train'} split")
    files = [file for shards in (_whole(trains[0]), _whole(tests[0]), *tests[1:]) for file in shards]
    return Found(files, lambda: _read(trains[0], tests, wanted))


def _splits(folder: Node, split_names: Sequence[str]) -> list[list[Node]]:
    """The shards of each of these splits that is there."""
    splits = []
    for split in split_names:
        named = [file for file in folder.files() if split in re.split(r"[\W_]", file.name.lower())]
        nested = folder.children[split].files() if split in folder.children else []
        splits.append([file for file in named + nested if file.name.lower().endswith(".parquet")])
    return [shards for shards in splits if shards]


def _whole(shards: list[Node]) -> list[Node]:
    numbered = re.search(r"\d+-of-(\d+)", shards[0].name)
    if numbered and int(numbered[1]) != len(shards):
        raise InputError(f"{shards[0]} is one of {int(numbered[1])} files, but {len(shards)} are there")
    return shards


def _read(train: list[Node], tests: list[list[Node]], wanted: Wanted) -> Decoded:
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise InputError(f"reading {train[0]} needs pyarrow: pip install pyarrow") from None
    from fedalign.data.readers.pictures import Encoded, choose_shape, decode

    test = _whole(next((shards for shards in tests if any(map(_is_labelled, shards))), tests[0]))
    if test is not tests[0]:
        warnings.warn(f"{tests[0][0]} has no labels, so the split of {test[0].name} is the test split", stacklevel=1)
    labels = {file: _labels(file) for file in train + test}
    classes, labels_of = _numbering(labels, train, wanted)

    def encoded(files: list[Node]) -> Iterator[Encoded]:
        for file in files:
            label_of = labels_of.get(file)
            for row, (cell, label) in enumerate(zip(_cells(file, IMAGE_COLUMNS), labels[file], strict=True)):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise InputError(f"{file}, row {row}: the image's bytes are not in the file")
                if label_of is not None and label not in label_of:
                    raise InputError(f"{file}, row {row}: label {label!r} is not one of the training split's classes")
                yield content, label if label_of is None else label_of[label], f"{file}, row {row}"

    shape = choose_shape(encoded(train), wanted)
    splits = decode(encoded(train), shape, wanted), decode(encoded(test), shape, wanted)
    return Decoded(classes, *splits, sum(map(len, labels.values())))


def _numbering(
    labels: dict[Node, list[Any]], train: list[Node], wanted: Wanted
) -> tuple[list[str] | None, dict[Node, dict[Any, int]]]:
    """The classes, and what each file's labels stand for, unless they are plain numbers."""
    listed = _listed_classes(train[0])
    names = listed or sorted({label for file in train for label in labels[file] if isinstance(label, str)})
    if not names:
        return default_classes(wanted), {}
    classes, renumbered = label_classes(names, wanted, train[0], numbered=bool(listed))
    known, labels_of = list(names), {}
    for file, found in labels.items():
        own = _listed_classes(file) or listed
        places: dict[Any, int] = {name: place for place, name in enumerate(known)}
        places |= match_classes(own, set(found), known, file) if own else {}
        labels_of[file] = {label: renumbered[at] if at < len(names) else at for label, at in places.items()}
    return classes + known[len(names) :], labels_of


def _is_labelled(file: Node) -> bool:
    """The Hub withholds a split's labels as −1, as nulls, or by leaving the column out."""
    from pyarrow.parquet import read_schema

    with reading(file), file.open() as stream:
        columns = read_schema(stream).names
    has_column = any(column in columns for column in LABEL_COLUMNS)
    return has_column and any(label not in (-1, None) for label in _cells(file, LABEL_COLUMNS))


def _labels(file: Node) -> list[Any]:
    labels = list(_cells(file, LABEL_COLUMNS))
    for row, label in enumerate(labels):
        if not isinstance(label, int | float | str):
            raise InputError(f"{file}, row {row}: the label should be one number or name, not {label!r}")
    return labels


def _cells(file: Node, choices: Sequence[str]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with reading(file), file.open() as stream:
        table = ParquetFile(stream)
        column = _column(table.schema_arrow.names, choices, file)
        for batch in table.iter_batches(ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()


def _listed_classes(file: Node) -> list[str]:
    from pyarrow.parquet import read_schema

    with reading(file), file.open() as stream:
        schema = read_schema(stream)
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        return [str(name) for name in features.get(_column(schema.names, LABEL_COLUMNS, file), {}).get("names", [])]


def _column(columns: Sequence[str], choices: Sequence[str], file: Node) -> str:
    for choice in choices:
        if choice in columns:
            return choice
    raise InputError(f"{file} has no column named {' or '.join(choices)}; it has {', '.join(columns)}")
