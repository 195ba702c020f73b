"""A user's own torch Datasets, from a "package.module:factory" path."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedalign.data.images.pictures import count_channels, deep_pixels, with_channels
from fedalign.data.readers.arrays import MAX_PLAIN_CHANNELS, as_images, to_stored
from fedalign.data.readers.base import Decoded, in_chunks
from fedalign.data.readers.classes import match_classes
from fedalign.data.readers.labels import task_hint
from fedalign.errors import InputError
from fedalign.seeding import seeded_globals
from fedalign.util.imports import load_object
from fedalign.util.objects import PREFIX, find

Example = tuple[NDArray[Any], Any, str]
_WHOLE_ARRAYS = ("multi-label", "segmentation")
_LABEL_KEYS = ("mask", "label", "labels")


def read_factory(path: str, root: str | None, resources: ExitStack, task: str) -> Decoded:
    """The examples of the Datasets that the factory at `path` returns, whose labels are those of `task`."""
    pair, shape, name = called_factory(path, root, resources), tensor_shape(path), path.removeprefix(PREFIX)
    if shape is not None and task == "segmentation":
        raise InputError(
            f"{name}: segmentation needs images of (channels, height, width), not tensors of shape {shape}"
        )
    test: Iterable[Example] = _examples(pair[1], f"{name} (test)", shape, task)
    if task in _WHOLE_ARRAYS:
        classes, test_classes = map(_class_names, pair)
        if classes and test_classes not in (None, classes):
            raise InputError(f"{name}: the test Dataset should list the training Dataset's classes, in their order")
    else:
        classes, test = matched_labels(pair, test, name)
    return Decoded(classes, in_chunks(_examples(pair[0], f"{name} (train)", shape, task)), in_chunks(test))


def tensor_shape(path: str) -> tuple[int, ...] | None:
    """The shape of an input, if `path` names Datasets given as objects whose inputs are tensors but not images."""
    shape = getattr(find(path, "data.name").value, "shape", None) if path.startswith(PREFIX) else None
    is_image = shape and len(shape) == 3 and (shape[0] <= MAX_PLAIN_CHANNELS or shape[2] > MAX_PLAIN_CHANNELS)
    return None if is_image else shape


def called_factory(path: str, root: str | None, resources: ExitStack) -> Sequence[Any]:
    """The training and test Datasets that the factory at `path` returns."""
    # One seed for every run, so that a factory's random_split is the same split in all of them.
    factory = load_object(path, "data.name")
    resources.enter_context(seeded_globals(0, "data factory"))
    with _naming_failures(f"data.name: {path}"):
        takes_root = root is not None and "root" in inspect.signature(factory).parameters
        pair = factory(root=root) if takes_root else factory()
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"data.name: {path} should return (training Dataset, test Dataset), not {type(pair).__name__}")
    return pair


def matched_labels(
    pair: Sequence[Any], test: Iterable[Example], path: str
) -> tuple[list[str] | None, Iterable[Example]]:
    """The training set's class names, and the `test` examples labelled by those."""
    classes, test_classes = map(_class_names, pair)
    # With a target_transform, the user has made the two splits' labels agree already.
    if (
        classes
        and test_classes not in (None, classes)
        and not getattr(_without_subsets(pair[1]), "target_transform", None)
    ):
        held = list(test)
        label_of = match_classes(test_classes or [], {label for _, label, _ in held}, classes, f"{path} (test)")
        test = ((image, label_of.get(label, label), origin) for image, label, origin in held)
    return classes, test


def items_of(dataset: Any, name: str) -> Iterator[tuple[Any, str]]:
    """Each item of `dataset`, with a name for errors."""
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
    with _naming_failures(name):
        items: Iterable[Any] = map(dataset.__getitem__, range(len(dataset))) if indexed else dataset
        for index, item in enumerate(items):
            yield item, f"{name}, example {index}"


@contextmanager
def _naming_failures(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{origin} failed: {type(error).__name__}: {error}") from error


def _without_subsets(dataset: Any) -> Any:
    return _without_subsets(dataset.dataset) if isinstance(dataset, torch.utils.data.Subset) else dataset


def _class_names(dataset: Any) -> list[str] | None:
    """The class names of `dataset`, where torchvision or Hugging Face keep them."""
    names, features = (getattr(_without_subsets(dataset), name, None) for name in ("classes", "features"))
    if names is None and isinstance(features, Mapping):
        names = getattr(features.get("label"), "names", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) and names else None


def _examples(dataset: Any, name: str, shape: tuple[int, ...] | None, task: str) -> Iterator[Example]:
    keys = _LABEL_KEYS if task == "segmentation" else _LABEL_KEYS[1:]
    with _naming_failures(name):
        for item, origin in items_of(dataset, name):
            if isinstance(item, Mapping) and (key := next((key for key in keys if key in item), None)):
                item = (item.get("image", item.get("img")), item[key])
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"{origin} should be an (image, label) pair, not {type(item).__name__}")
            # A copy, since a Dataset may fill the same buffer for each example.
            label = np.array(item[1].numpy(force=True) if isinstance(item[1], torch.Tensor) else item[1])
            if label.size != 1 and task not in _WHOLE_ARRAYS:
                raise InputError(
                    f"{origin}: the label should be one number, not an array of shape {label.shape}"
                    f"{task_hint(label.shape)}"
                )
            if shape is not None and getattr(item[0], "shape", None) != shape:
                raise InputError(f"{origin} should be a tensor of shape {shape}, as the first one is")
            image = _as_array(item[0] if shape is None else item[0].flatten(), origin)
            yield image, label if task in _WHOLE_ARRAYS else label.item(), origin


def _as_array(image: Any, origin: str) -> NDArray[Any]:
    if isinstance(image, Image.Image):
        deep = deep_pixels(image)
        return np.atleast_3d(np.asarray(with_channels(image, count_channels(image)))) if deep is None else deep
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    # A copy, since a Dataset may fill the same buffer for each example.
    return to_stored(as_images(np.array(image)[None], origin, channels_first=is_tensor)[0])
