"""Image classification data as the Hugging Face Hub stores it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fedalign.data.readers.base import Decoded, Found, Wanted
from fedalign.data.readers.classes import default_classes, label_classes
from fedalign.data.readers.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("fine_label", "label", "labels")
ROWS_AT_ONCE = 256


def parquet_files(folder: Node, wanted: Wanted) -> Found | None:
    train, test = _shards(folder, TRAIN_NAMES), _shards(folder, TEST_NAMES)
    if not train and not test:
        return None
    if not train or not test:
        raise InputError(f"{folder} has parquet files, but none of a {'test' if train else 'train'} split")
    return Found(train + test, lambda: _read(train, test, wanted))


def _shards(folder: Node, split_names: Sequence[str]) -> list[Node]:
    for split in split_names:
        named = [file for file in folder.files() if split in re.split(r"[\W_]", file.name.lower())]
        nested = folder.children[split].files() if split in folder.children else []
        shards = [file for file in named + nested if file.name.lower().endswith(".parquet")]
        if shards:
            numbered = re.search(r"\d+-of-(\d+)", shards[0].name)
            if numbered and int(numbered[1]) != len(shards):
                raise InputError(f"{shards[0]} is one of {int(numbered[1])} files, but {len(shards)} are there")
            return shards
    return []


def _read(train: list[Node], test: list[Node], wanted: Wanted) -> Decoded:
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise InputError(f"reading {train[0]} needs pyarrow: pip install pyarrow") from None
    from fedalign.data.readers.pictures import Encoded, choose_shape, decode

    labels = {file: _labels(file) for file in train + test}
    classes = default_classes(wanted)
    if names := _listed_classes(train[0]):
        classes, renumbered = label_classes(names, wanted, train[0], numbered=True)
        label_of: dict[Any, int] | None = dict(enumerate(renumbered))
    elif names := sorted({label for file in train for label in labels[file] if isinstance(label, str)}):
        classes, renumbered = label_classes(names, wanted, train[0], numbered=False)
        label_of = dict(zip(names, renumbered, strict=True))
    else:
        label_of = None

    def encoded(files: list[Node]) -> Iterator[Encoded]:
        for file in files:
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
