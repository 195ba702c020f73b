"""A user's own arrays in an .npz file."""

import re
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data import limits
from fedalign.data.readers.base import Chunk, Decoded
from fedalign.data.readers.classes import sorted_names
from fedalign.data.readers.pickles import as_text
from fedalign.data.readers.tree import reading
from fedalign.errors import InputError

MAX_PLAIN_CHANNELS = 4
_SPELLINGS = {"x": "x|images?|data|inputs", "y": "y|labels?|targets|masks?"}


def read_npz(path: str, task: str = "classification") -> Decoded:
    """The training and test arrays in the file at `path`, whose labels are those of `task`."""
    with reading(path), zipfile.ZipFile(path) as archive:
        limits.check_memory(sum(member.file_size for member in archive.infolist()), path)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def load(key: str) -> NDArray[Any]:
            with archive.open(members[key]) as stream:
                try:
                    return np.lib.format.read_array(stream, allow_pickle=False)
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    raise InputError(f"{path}: {key} holds Python objects, and only plain arrays are read") from None

        keys = [_key(list(members), part, split, path) for part in _SPELLINGS for split in ("train", "test")]
        arrays = [load(key) for key in keys]
        listed = [load(key) for key in ("classes", "class_names") if key in members]
    origins = [f"{path}: {key}" for key in keys]
    images = [as_images(array, origin) for array, origin in zip(arrays[:2], origins, strict=False)]
    as_bytes = all(_holds_bytes(array) for array in images)
    images = [to_stored(array.astype(np.uint8, copy=False) if as_bytes else array) for array in images]
    classes = [as_text(name) for name in listed[0].ravel()] if listed else None
    labels = arrays[2:]
    if task not in ("multi-label", "segmentation"):
        classes, labels = _numbered(list(map(_one_label_each, labels)), classes, path)
    train, test = (
        [Chunk(images[index], labels[index], f"{origins[index]} with {keys[2 + index]}")] for index in (0, 1)
    )
    return Decoded(classes, train, test)


def as_images(array: NDArray[Any], origin: str, *, channels_first: bool = False) -> NDArray[Any]:
    """View (N, D), (N, H, W), (N, H, W, C) or (N, C, H, W) as (N, H, W, C). `channels_first` settles a tie."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin} should hold numbers, not {array.dtype}")
    if array.ndim in (2, 3):
        return array[:, None, :, None] if array.ndim == 2 else array[..., None]
    if array.ndim != 4:
        raise InputError(f"{origin}: an example should have 1 to 3 dimensions, not shape {array.shape[1:]}")
    first, middle, last = array.shape[1:]
    if (first <= MAX_PLAIN_CHANNELS) != (last <= MAX_PLAIN_CHANNELS):
        channels_first = first < last
    elif not channels_first:
        if (first == middle) == (middle == last):
            raise InputError(f"{origin}: cannot tell which axis of {array.shape[1:]} holds the channels")
        channels_first = middle == last
    return array.transpose(0, 2, 3, 1) if channels_first else array


def to_stored(array: NDArray[Any]) -> NDArray[Any]:
    """`array` as the cache stores it: bytes stay bytes, and other numbers become float32."""
    with np.errstate(over="ignore"):  # the cache reports what is not finite
        return array if array.dtype == np.uint8 else array.astype(np.float32, copy=False)


def _key(keys: list[str], part: str, split: str, path: str) -> str:
    pattern = re.compile(rf"({_SPELLINGS[part]})[_-]?{split}|{split}[_-]?({_SPELLINGS[part]})", re.IGNORECASE)
    found = [key for key in keys if pattern.fullmatch(key)]
    if len(found) != 1:
        problem = f"several arrays that could be {part}_{split}" if found else f"no array {part}_{split}"
        raise InputError(
            f"{path} has {problem}; it needs x_train, y_train, x_test and y_test, and has {', '.join(keys)}"
        )
    return found[0]


def _holds_bytes(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "iu" and array.min(initial=0) >= 0 and array.max(initial=0) <= 255


def _one_label_each(labels: NDArray[Any]) -> NDArray[Any]:
    """Flatten a column of labels, and read one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    numeric = labels.ndim == 2 and labels.size and labels.dtype.kind in "biuf"
    if numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    return labels


def _numbered(
    splits: list[NDArray[Any]], classes: list[str] | None, path: str
) -> tuple[list[str] | None, list[NDArray[Any]]]:
    """Turn labels that are names into numbers."""
    if any(labels.dtype.kind not in "SU" or labels.ndim != 1 for labels in splits):
        return classes, splits
    names = [[as_text(label) for label in labels.tolist()] for labels in splits]
    classes = classes or sorted_names(list({*names[0], *names[1]}))
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := sorted({*names[0], *names[1]} - set(classes)):
        raise InputError(f"{path}: label {unknown[0]!r} is not in its array of classes")
    return classes, [np.array([label_of[name] for name in split], np.int64) for split in names]
