"""Python objects in place of import paths: a model, Datasets or a method from a script or a notebook.

A config is text, so it names such an object as "__object__:NAME". The objects can be found by those paths, in this
process and in its workers, until the call that was given them returns.
"""

import os
import pickle
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fedalign.errors import InputError

PREFIX = "__object__:"
IMPORTABLE_KEYS = (
    "data.name",
    "partition.name",
    "model.name",
    "strategy.name",
    "strategy.aggregator",
    "strategy.sampler",
    "protocol.name",
    "protocol.graph",
    "client.optimizer",
    "client.schedule",
    "client.mods",
    "local.name",
    "upload.name",
    "reset.name",
    "eval.metrics",
    "eval.by",
)
"""The settings that take an import path, and so an object."""
_FILE_VARIABLE = "FEDALIGN_OBJECTS"


class Given(NamedTuple):
    """An object that was given in place of an import path.

    Attributes:
        value: What an import of the path would return.
        digest: A digest of the object's code and settings.
        inputs: A digest of each file and environment variable that it names.
    """

    value: Any
    digest: str
    inputs: dict[str, str]


class Datasets(NamedTuple):
    """Two Datasets that stand in for a data factory. `shape` is an input's, unless the inputs are images."""

    train: Any
    test: Any
    shape: tuple[int, ...] | None

    def __call__(self) -> tuple[Any, Any]:
        return self.train, self.test


class _Registry:
    """The objects of one call, by path."""

    def __init__(self, objects: Mapping[str, Given], cleanup: ExitStack) -> None:
        self.objects, self._cleanup, self._writing = objects, cleanup, threading.Lock()
        self._file: Path | None = None

    def file(self) -> Path:
        """The objects, pickled once. Functions and classes of a script or a notebook go by value."""
        import cloudpickle

        with self._writing:
            if self._file is None:
                file = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fedalign-")), "objects")
                try:
                    with file.open("wb") as output:
                        cloudpickle.dump(dict(self.objects), output)
                except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                    raise InputError(
                        f"a worker process cannot be sent {names(self.objects)}: {error}. Set engine.workers = 0 "
                        "for one run, or name it by an import path"
                    ) from error
                self._file = file
            return self._file


_registry: _Registry | None = None


@contextmanager
def lending(objects: Mapping[str, Given]) -> Iterator[None]:
    """Let `find` return `objects`, by their paths, until the block ends."""
    global _registry
    before = _registry
    with ExitStack() as cleanup:
        _registry = _Registry(objects, cleanup) if objects else before
        try:
            yield
        finally:
            _registry = before


def find(path: str, key: str) -> Given:
    """The object at `path`, which the setting `key` names."""
    global _registry
    if _registry is None and (file := os.environ.get(_FILE_VARIABLE)):
        with Path(file).open("rb") as pickled:
            _registry = _Registry(pickle.load(pickled), ExitStack())
    if _registry is None or path not in _registry.objects:
        raise InputError(
            f"{key}: {names([path])} was given as a Python object, and a folder cannot hold one. "
            "Call fedalign.run or fedalign.compare with the same objects again"
        )
    return _registry.objects[path]


def worker_environment() -> dict[str, str]:
    """The variable by which a worker that is not forked finds the objects, if there are any."""
    if _registry is None or _FILE_VARIABLE in os.environ:
        return {}
    return {_FILE_VARIABLE: str(_registry.file())}


def names(paths: Iterable[str]) -> str:
    """The objects at `paths`, as text."""
    return ", ".join(path.removeprefix(PREFIX) for path in paths)
