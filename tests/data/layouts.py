"""Write small data sets in the layouts that people have, and read them back."""

import gzip
import io
import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from fedalign.config.data import DataSettings
from fedalign.data import Data, load_data
from fedalign.data.cache import Stored, StoredSplit

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def examples(count, classes, shape=(32, 32, 3), seed=0):
    """Random images, sorted by class so that class folders keep their order."""
    images = np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)
    return images, np.arange(count) * classes // count


TRAIN, TEST = examples(20, 10), examples(10, 10, seed=1)


def load(name, root, **settings):
    return load_data(DataSettings(name=name, root=str(root), **settings))


def in_memory(train, test, **settings):
    classes = [f"c{label}" for label in range(train[1].max() + 1)]
    stored = Stored(StoredSplit(*train), StoredSplit(*test), classes, [0.5], [0.25], "digest")
    return Data(stored, DataSettings(**settings), None)


def contents(data, split):
    """The split's stored images and labels, in the source's order."""
    held = data.examples(split)
    order = np.argsort(held.rows)
    return held.images.on(torch.device("cpu")).numpy()[held.rows[order]], held.labels[order]


def assert_holds(data, train=TRAIN, test=TEST):
    for split, expected in (("train", train), ("test", test)):
        for actual, wanted in zip(contents(data, split), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(buffer, "PNG")
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def cifar10_batches():
    for number in range(5):
        yield f"data_batch_{number + 1}", *(part[4 * number : 4 * number + 4] for part in TRAIN)
    yield "test_batch", *TEST


def python2_pickle(data, labels):
    """Opcode for opcode what Python 2 wrote: byte strings for keys and content, and NumPy's old module names."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def number(value):
        return b"J" + struct.pack("<i", value)

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNN" + number(-1) * 2 + b"K\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1" + b"".join(map(number, data.shape)) + b"\x86" + dtype + b"\x89" + text(data.tobytes()) + b"tb"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + b"](" + b"".join(map(number, labels)) + b"eu."


def cifar10_python(parent, protocol=3):
    folder = parent / "cifar-10-batches-py"
    for name, images, labels in cifar10_batches():
        if protocol == "python2":
            write(folder / name, python2_pickle(planes(images), labels))
        else:
            write(folder / name, pickle.dumps({"data": planes(images), b"labels": list(labels)}, protocol))
    write(folder / "batches.meta", pickle.dumps({b"label_names": [name.encode() for name in CIFAR10]}))
    return folder


def cifar10_binary(parent):
    folder = parent / "cifar-10-batches-bin"
    for name, images, labels in cifar10_batches():
        write(folder / f"{name}.bin", np.column_stack([np.uint8(labels), planes(images)]).tobytes())
    write(folder / "batches.meta.txt", "\r\n".join([*CIFAR10, "", ""]).encode())
    return folder


def class_folders(parent, names=CIFAR10, train=TRAIN, test=TEST, folder="cifar10-folders"):
    for split, (images, labels) in (("train", train), ("test", test)):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            write(parent / folder / split / names[label] / f"{index:03}.png", png(image))
    return parent / folder


def parquet(parent, names=None, relabel=lambda labels: labels, train=TRAIN, test=TEST, columns=("img", "label")):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    folder = parent / "cifar10" / "plain_text"
    folder.mkdir(parents=True)
    for split, (images, labels) in (("train", train), ("test", test)):
        cells = [{"bytes": png(image), "path": None} for image in images]
        table = arrow.table(dict(zip(columns, (cells, relabel(labels)), strict=True)))
        if names:
            features = {"info": {"features": {columns[1]: {"names": names, "_type": "ClassLabel"}}}}
            table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
        half = len(table) // 2
        for shard, part in enumerate((table[:half], table[half:])):
            writer.write_table(part, folder / f"{split}-{shard:05}-of-00002.parquet")
    return folder.parent


def idx(folder, train, test, suffix=""):
    for stem, arrays in (("train", train), ("t10k", test)):
        for kind, array in (("images-idx3", arrays[0][..., 0]), ("labels-idx1", np.uint8(arrays[1]))):
            content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            write(folder / f"{stem}-{kind}-ubyte{suffix}", gzip.compress(content) if suffix else content)
    return folder


def archived(folder, form):
    path = shutil.make_archive(str(folder), form, folder.parent, folder.name)
    shutil.rmtree(folder)
    return type(folder)(path)


def npz(path, train=TRAIN, test=TEST, **more):
    np.savez(path, **{"x_train": train[0], "y_train": train[1], "x_test": test[0], "y_test": test[1]} | more)
    return path
