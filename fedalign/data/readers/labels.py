"""Check that the labels which a reader gives are those of `data.task`, and bring them to the form of the cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data.readers.base import Chunk
from fedalign.errors import InputError

MASK_TYPE = np.dtype("<i2")


def checked_labels(chunk: Chunk, task: str, num_classes: int) -> NDArray[Any]:
    """The labels of `chunk`, for `task`. In classification they are under `num_classes`."""
    labels, count = chunk.labels, len(chunk.images)
    if labels.shape[:1] != (count,) or (labels.ndim != 1 and task not in ("multi-label", "segmentation")):
        raise InputError(
            f"{chunk.origin} has {count:,} images but {describe_shape(labels.shape) or 1} labels"
            f"{task_hint(labels.shape[1:])}"
        )
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{chunk.origin}: labels should be whole numbers, not {labels.dtype}")
    if task == "regression":
        return _numbers(labels, chunk.origin)
    if task == "multi-label":
        return _indicators(labels, chunk.origin)
    if task == "segmentation":
        return _masks(labels, chunk.images.shape[1:3], chunk.origin)
    return _classes(labels, num_classes, chunk.origin)


def task_hint(shape: tuple[int, ...]) -> str:
    """The end of an error about an example whose label has this `shape`, where one number was expected."""
    if not (sides := sum(side > 1 for side in shape)):
        return ""
    task, what = ("multi-label", "several labels an example") if sides == 1 else ("segmentation", "masks")
    return f'; for {what}, set data.task = "{task}"'


def describe_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _classes(labels: NDArray[Any], num_classes: int, origin: str) -> NDArray[np.int64]:
    valid = (labels >= 0) & (labels < np.int64(num_classes)) & (labels == np.floor(labels))
    if not valid.all():
        label = labels[~valid][0]
        hint = '; to predict a number, set data.task = "regression"' if label > np.floor(label) else ""
        raise InputError(f"{origin}: label {label} is not a whole number from 0 to {num_classes - 1}{hint}")
    return labels.astype("<i8")


def _numbers(labels: NDArray[Any], origin: str) -> NDArray[np.float64]:
    if not (finite := np.isfinite(labels)).all():
        raise InputError(f"{origin}: the label at index {finite.argmin()} is {labels[finite.argmin()]}")
    return labels.astype("<f8")


def _indicators(labels: NDArray[Any], origin: str) -> NDArray[np.uint8]:
    if labels.ndim != 2 or labels.shape[1] < 2:
        raise InputError(
            f"{origin}: a multi-label example needs a 0 or 1 for each of two or more labels, and has "
            f"{describe_shape(labels.shape[1:]) or 1} value(s)"
        )
    if (wrong := (labels != 0) & (labels != 1)).any():
        raise InputError(f"{origin}: in multi-label each label should be 0 or 1, not {labels[wrong][0]}")
    return labels.astype(np.uint8)


def _masks(masks: NDArray[Any], size: tuple[int, ...], origin: str) -> NDArray[np.int16]:
    if masks.shape[1:] not in (size, (1, *size), (*size, 1)):
        raise InputError(
            f"{origin}: a mask should be {describe_shape(size)}, as its image is, with a class's number for each "
            f"pixel, and not {describe_shape(masks.shape[1:]) or 'one value'}"
        )
    with np.errstate(invalid="ignore"):
        whole = masks.astype(MASK_TYPE)
    if (wrong := whole != masks).any():
        raise InputError(
            f"{origin}: a mask should hold whole numbers, up to {np.iinfo(MASK_TYPE).max:,}, and has "
            f"{masks[wrong][0]:g}; do not scale masks, and resize them by the nearest pixel"
        )
    return whole.reshape(-1, *size)
