"""MNIST and Fashion-MNIST as IDX files, gzipped or not."""

import gzip
import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.readers.base import Chunk, Decoded, Found, Wanted
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# The two data sets share their file names; their first training labels tell them apart.
FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist", (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist"}


def idx_files(folder: Node, wanted: Wanted) -> Found | None:
    present: dict[str, Node] = {}
    for file in folder.files():
        present.setdefault(re.sub(r"\.gz$", "", file.name.lower()).replace(".", "-"), file)
    missing = [name for name in FILES if name not in present]
    if len(missing) == len(FILES):
        return None
    if missing:
        raise InputError(f"{folder} holds only a part of {wanted.name}: {', '.join(missing)} is missing")
    files = [present[name] for name in FILES]

    def chunks(image_file: Node, label_file: Node) -> Iterator[Chunk]:
        labels = _read_array(label_file, 1)
        actual = FIRST_LABELS.get(tuple(labels[:10].tolist()), wanted.name)
        if actual != wanted.name:
            raise InputError(f"{folder} holds {actual}, but data.name is {wanted.name}")
        yield Chunk(_read_array(image_file, 3)[..., None], labels, f"{image_file} with {label_file.name}")

    return Found(files, lambda: Decoded(wanted.classes, chunks(*files[:2]), chunks(*files[2:])))


def _read_array(file: Node, dimensions: int) -> NDArray[Any]:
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
