"""Read CIFAR, MNIST and the built-in sample from their own file formats."""

import base64
import gzip
import io
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.readers.base import Chunk, Decoded, Found, Wanted
from fedalign.data.readers.classes import default_classes
from fedalign.data.readers.pickles import as_text, load_plain
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

IMAGE_BYTES = 3 * 32 * 32
# Each batch with its published number of images; the test batch is last.
BATCHES = {
    "cifar10": dict.fromkeys([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], 10_000),
    "cifar100": {"train": 50_000, "test": 10_000},
}
IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# The two data sets share their file names; their first training labels tell them apart.
FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist", (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist"}
SAMPLE = Path(__file__).resolve().parent.parent / "sample" / "fashion-mnist.json"


def python_batches(folder: Node, wanted: Wanted) -> Found | None:
    """CIFAR-10 or CIFAR-100 as pickled batches."""
    meta_name, label_key = ("batches.meta", "label") if wanted.name == "cifar10" else ("meta", "fine_label")
    meta = folder.file(meta_name)
    batches = _all_batches(folder, wanted, "", meta)
    if not batches:
        return None

    def chunks(files: Sequence[Node]) -> Iterator[Chunk]:
        for file in files:
            content = load_plain(file.read(), str(file))
            planes, labels = _entry(content, "data", file), _entry(content, f"{label_key}s", file)
            if not isinstance(planes, np.ndarray) or planes.dtype != np.uint8 or planes.shape[1:] != (IMAGE_BYTES,):
                raise InputError(f"{file}: 'data' should be an array of N × {IMAGE_BYTES} bytes")
            if not isinstance(labels, np.ndarray) and not _is_list_of(labels, int):
                raise InputError(f"{file}: '{label_key}s' should be a list of whole numbers")
            yield Chunk(_interleave(planes), np.asarray(labels), str(file))

    def read() -> Decoded:
        classes = default_classes(wanted)
        if meta:
            names = _entry(load_plain(meta.read(), str(meta)), f"{label_key}_names", meta)
            if not isinstance(names, np.ndarray) and not _is_list_of(names, str | bytes):
                raise InputError(f"{meta}: '{label_key}_names' should be a list of names")
            classes = [as_text(name) for name in np.ravel(names)]
        return Decoded(classes, chunks(batches[:-1]), chunks(batches[-1:]))

    return Found([*batches, meta] if meta else batches, read)


def binary_batches(folder: Node, wanted: Wanted) -> Found | None:
    """CIFAR-10 or CIFAR-100 as binary batches."""
    # A CIFAR-100 record begins with a coarse label and then the fine one.
    meta_name, label_bytes = ("batches.meta.txt", 1) if wanted.name == "cifar10" else ("fine_label_names.txt", 2)
    meta = folder.file(meta_name)
    batches = _all_batches(folder, wanted, ".bin", meta)
    if not batches:
        return None
    record = label_bytes + IMAGE_BYTES

    def chunks(files: Sequence[Node]) -> Iterator[Chunk]:
        for file in files:
            with reading(file):
                records = np.frombuffer(file.read(), np.uint8).reshape(-1, record)
            yield Chunk(_interleave(records[:, label_bytes:]), records[:, label_bytes - 1], str(file))

    def read() -> Decoded:
        _check_lengths(batches, record, list(BATCHES[wanted.name].values()))
        with reading(meta):
            classes = meta.read().decode("utf-8-sig").split() if meta else default_classes(wanted)
        return Decoded(classes, chunks(batches[:-1]), chunks(batches[-1:]))

    return Found([*batches, meta] if meta else batches, read)


def _all_batches(folder: Node, wanted: Wanted, suffix: str, meta: Node | None) -> list[Node]:
    files = {name + suffix: folder.file(name + suffix) for name in BATCHES[wanted.name]}
    present = [file for file in files.values() if file]
    if (present or meta) and len(present) < len(files):
        missing = ", ".join(name for name, file in files.items() if not file)
        raise InputError(f"{folder} holds only a part of {wanted.name}: {missing} is missing")
    return present


def _check_lengths(batches: list[Node], record: int, published: list[int]) -> None:
    """Refuse a batch that is cut short. It has no header, so only the other batches show a cut between records."""
    counts = [file.size() / record for file in batches]
    whole_set = any(count == size for count, size in zip(counts, published, strict=True))
    least = published if whole_set else [max(counts[:-1]) - 1] * (len(counts) - 1) + [1]
    for file, count, minimum in zip(batches, counts, least, strict=True):
        if count < minimum or not count.is_integer():
            raise InputError(f"{file} is cut short: it holds {count:,.2f} records of {record:,} bytes")


def _entry(content: dict[str, Any], key: str, file: Node) -> Any:
    if key not in content:
        raise InputError(f"{file} has no {key!r} entry; it has {', '.join(content) or 'none'}")
    return content[key]


def _is_list_of(value: object, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _interleave(planes: NDArray[Any]) -> NDArray[Any]:
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def idx_files(folder: Node, wanted: Wanted) -> Found | None:
    """MNIST or Fashion-MNIST as IDX files, gzipped or not."""
    present: dict[str, Node] = {}
    for file in folder.files():
        present.setdefault(re.sub(r"\.gz$", "", file.name.lower()).replace(".", "-"), file)
    missing = [name for name in IDX_FILES if name not in present]
    if len(missing) == len(IDX_FILES):
        return None
    if missing:
        raise InputError(f"{folder} holds only a part of {wanted.name}: {', '.join(missing)} is missing")
    files = [present[name] for name in IDX_FILES]

    def chunks(image_file: Node, label_file: Node) -> Iterator[Chunk]:
        labels = _read_idx(label_file, 1)
        actual = FIRST_LABELS.get(tuple(labels[:10].tolist()), wanted.name)
        if actual != wanted.name:
            raise InputError(f"{folder} holds {actual}, but data.name is {wanted.name}")
        yield Chunk(_read_idx(image_file, 3)[..., None], labels, f"{image_file} with {label_file.name}")

    return Found(files, lambda: Decoded(wanted.classes, chunks(*files[:2]), chunks(*files[2:])))


def _read_idx(file: Node, dimensions: int) -> NDArray[Any]:
    content = file.read()
    # By content: browsers unpack a .gz and keep its name.
    stream = gzip.GzipFile(fileobj=io.BytesIO(content)) if content[:2] == b"\x1f\x8b" else io.BytesIO(content)
    with reading(file):
        magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise InputError(f"{file} is not an IDX file of bytes in {dimensions} dimension(s)")
        size = math.prod(shape)
        limits.check_memory(size, file)
        values = stream.read(size + 1)
        if len(values) != size:
            raise ValueError(
                f"its header promises {size:,} bytes, and {'more' if len(values) > size else 'fewer'} follow"
            )
    return np.frombuffer(values, np.uint8).reshape(shape)


def read_sample() -> Decoded:
    """The Fashion-MNIST sample inside the package. It is JSON because a Flower app bundle drops binary files."""
    sample = json.loads(SAMPLE.read_bytes())

    def unpack(split: str) -> list[Chunk]:
        images, labels = (
            np.frombuffer(zlib.decompress(base64.b64decode(sample[split][key])), np.uint8)
            for key in ("images", "labels")
        )
        return [Chunk(images.reshape(-1, 28, 28, 1), labels, str(SAMPLE))]

    return Decoded(sample["classes"], unpack("train"), unpack("test"))
