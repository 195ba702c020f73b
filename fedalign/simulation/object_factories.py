"""Make a module, a method or Datasets look like the factory or the class that an import path names."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fedalign.config import Config
from fedalign.data.readers.factory import items_of
from fedalign.errors import InputError
from fedalign.methods import LocalMethod
from fedalign.runs.object_digests import Dependencies
from fedalign.runs.plugins import import_paths, outside_inputs
from fedalign.seeding import seeded_globals
from fedalign.training.optimizers import check_optimizer
from fedalign.util.objects import PREFIX, Datasets, Given, find, names


def wrapped(key: str, value: Any, *, is_pair: bool) -> Given:
    """`value` as the setting `key` would import it. With `is_pair`, it is a training and a test Dataset."""
    if is_pair:
        if any(isinstance(one, torch.utils.data.DataLoader) for one in value):
            raise InputError(f"{key} takes Datasets, and fedalign makes the batches; give each DataLoader's .dataset")
        # The run knows its data by content.
        return Given(Datasets(value[0], value[1], _tensor_shape(value[0])), "", {})
    if isinstance(value, {"model.name": nn.Module, "local.name": LocalMethod}.get(key, ())):
        try:
            value = _independent_copy(value)
        except Exception as error:
            raise InputError(f"{key}: each process needs its own copy of {type(value).__name__}: {error}") from error
        if isinstance(value, LocalMethod):
            return _with_digests(_class_of_copies(value), value)
        value.cpu().train().zero_grad()
        return _with_digests(_CopyingFactory(value), value)
    if key.startswith("eval.") and isinstance(value, nn.Module) and hasattr(value, "reset"):
        # What a metric has already counted is no part of the run.
        (value := copy.deepcopy(value).cpu()).reset()  # type: ignore[operator]
    if not callable(value):
        wanted = {"data.name": "a pair of Datasets, (train, test)", "local.name": "a LocalMethod, or a subclass"}
        raise InputError(f"{key} should be {wanted.get(key, 'a class or a function')}, not a {type(value).__name__}")
    return _with_digests(_UnsharedFactory(value) if key == "model.name" else value, value)


def _with_digests(factory: Any, original: Any) -> Given:
    found = Dependencies(original)
    return Given(factory, found.digest, outside_inputs(found))


def _independent_copy(value: Any) -> Any:
    """A deep copy of `value`. Functions are not copied, so a closure over a layer of `value` is refused."""
    layers = list(value.modules()) if isinstance(value, nn.Module) else []
    for name, member in (item for layer in layers for item in vars(layer).items() if inspect.isfunction(item[1])):
        if any(
            isinstance(one, nn.Module) and one in layers for one in inspect.getclosurevars(member).nonlocals.values()
        ):
            raise TypeError(f"a copy's function {name!r} would call the original's layers; make it a method")
    return copy.deepcopy(value)


def _class_of_copies(method: LocalMethod) -> type:
    """A class that takes no arguments and makes a copy of `method`, since a config names classes."""
    members = {"__new__": lambda _: copy.deepcopy(method), "needs": method.needs, "__module__": type(method).__module__}
    return type(type(method).__name__, (type(method),), members)


def _tensor_shape(dataset: Any) -> tuple[int, ...] | None:
    """The shape of the first input, if it is a row or a tensor of numbers that are not pixels."""
    with seeded_globals(0, "data factory"):
        item, _ = next(items_of(dataset, "data (train)"), (None, ""))
    first = item[0] if isinstance(item, tuple | list) and item else None
    if isinstance(first, np.ndarray | torch.Tensor) and first.ndim == 1:
        return tuple(first.shape)
    if isinstance(first, torch.Tensor) and (
        first.is_floating_point() or (first.ndim == 2 and first.dtype != torch.uint8)
    ):
        return tuple(first.shape)
    return None


def check_objects(config: Config, *, on_cluster: bool = False) -> None:
    """Refuse a config whose objects are missing, cannot reach the clients, or cannot do what it asks of them."""
    found = {path: find(path, key).value for key, path in import_paths(config) if path.startswith(PREFIX)}
    check_optimizer(config.client)
    if found and (on_cluster or config.engine.name != "local"):
        raise InputError(
            f"{'A Ray cluster' if on_cluster else 'engine.name = flower'} may train on other machines, which get only "
            f'the config, so it cannot carry {names(found)}. Put the code in a module, and name it as "module:name"'
        )
    if isinstance(found.get(config.model.name), _CopyingFactory) and config.client.independent_init:
        raise InputError("client.independent_init draws fresh weights, so give a function that makes the model")


class _CopyingFactory:
    """A factory that makes copies of `original`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __call__(self) -> Any:
        return copy.deepcopy(self.original)


class _UnsharedFactory:
    """Calls a model's factory, and copies the result if it holds a module that the caller made beforehand."""

    def __init__(self, factory: Any) -> None:
        self.__wrapped__ = factory

    def __call__(self, **arguments: Any) -> Any:
        model = self.__wrapped__(**arguments)
        if not isinstance(model, nn.Module):
            return model
        with seeded_globals(0, "second model"):
            other = self.__wrapped__(**arguments)
        return _independent_copy(model) if model is other or _addresses(model) & _addresses(other) else model


def _addresses(model: nn.Module) -> set[int]:
    tensors = [one for one in (*model.parameters(), *model.buffers()) if not one.is_sparse]
    return {id(one) if is_lazy(one) else one.data_ptr() for one in tensors} - {0}
