"""Replace the Python objects in a call to `run` or `compare` by paths, which a config can hold."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedalign.config import ConfigSource, Overrides, load_config
from fedalign.config.base import IMPORT_PATH, as_list
from fedalign.config.keys import flatten
from fedalign.config.loading import read_overrides, written_settings
from fedalign.errors import InputError
from fedalign.util.objects import IMPORTABLE_KEYS, PREFIX, Datasets, Given, lending

_NORMALISING = {"data.normalize", "data.mean", "data.std"}


@dataclass
class WithoutObjects:
    """A call's config and overrides, with a path in the place of each of its `objects`."""

    config: ConfigSource
    overrides: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Given] = field(default_factory=dict)
    _given: dict[str, Any] = field(default_factory=dict)
    _paths: dict[int, str] = field(default_factory=dict)

    def settings(self, tables: Mapping[str, Any], *, grid: bool = False) -> dict[str, Any]:
        """`tables` by dotted keys, without objects. In a `grid`, each key has a list of values."""
        flat = flatten(tables)
        for key in [key for key in flat if key in IMPORTABLE_KEYS]:
            is_many = grid and isinstance(flat[key], list | tuple) and not _is_pair(key, flat[key])
            flat[key] = [self._value(key, one) for one in flat[key]] if is_many else self._value(key, flat[key])
        if isinstance(flat.get("arm"), list):
            flat["arm"] = [self._arm(arm) if isinstance(arm, Mapping) else arm for arm in flat["arm"]]
        if not grid and self._skips_normalising([flat.get("data.name")]) and not flat.keys() & _NORMALISING:
            flat["data.normalize"] = False
        return flat

    def grid(self, source: Any) -> Any:
        """`vary` or `tune`, without objects."""
        if not isinstance(source, Mapping):
            return source
        flat = self.settings(source, grid=True)
        paths = flat.get("data.name")
        if self._skips_normalising(paths if isinstance(paths, list) else [paths]):
            self.overrides["data.normalize"] = False
        return flat

    def _arm(self, arm: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self.settings(part, grid=name == "tune") if isinstance(part, Mapping) else part
            for name, part in arm.items()
        }

    def _value(self, key: str, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | os.PathLike):
            return value
        if key == "protocol.graph" and hasattr(value, "is_directed") and not isinstance(value, type):
            return _edges(value)
        if isinstance(value, list | tuple) and not _is_pair(key, value):
            if key == "data.name":
                raise InputError(
                    "data.name should be a pair of Datasets, (train, test); put tensors in a TensorDataset"
                )
            return [self._value(key, one) for one in value]
        if id(value) not in self._paths:
            # Imported late: PyTorch takes seconds, and a bad request is refused at once.
            from fedalign.simulation.object_factories import wrapped

            stem = _name(key, value)
            paths = [f"{PREFIX}{stem}", *(f"{PREFIX}{stem}_{number}" for number in range(2, len(self.objects) + 2))]
            self._paths[id(value)] = path = next(one for one in paths if one not in self.objects)
            self.objects[path] = wrapped(key, value, is_pair=_is_pair(key, value))
        return self._paths[id(value)]

    def _skips_normalising(self, paths: list[Any]) -> bool:
        """Whether `paths` name Datasets of plain tensors, and no setting asks for them to be normalised."""
        found = [self.objects[path].value if str(path) in self.objects else None for path in paths]
        are_tensors = [isinstance(one, Datasets) and one.shape is not None for one in found]
        if not any(are_tensors):
            return False
        given = written_settings(self.config) | self._given
        if _NORMALISING & given.keys() or given.get("data.tokens"):
            return False
        if not all(are_tensors):
            raise InputError("data.name lists plain tensors beside other data; set data.normalize for all of them")
        return True


def take_objects(
    config: ConfigSource, overrides: Overrides, *, model: Any = None, data: Any = None, methods: Sequence[Any] = ()
) -> WithoutObjects:
    """The arguments of `fedalign.run` without their objects. `methods` come after those that the config names."""
    settings = read_overrides(overrides)
    taken = WithoutObjects(config, _given=settings)
    for key, value in (("model.name", model), ("data.name", data)):
        if value is not None and key in settings:
            raise InputError(f"{key} is set twice: in the overrides, and by {key.removesuffix('.name')}=")
        settings |= {} if value is None else {key: value}
    taken.config = taken.settings(config) if isinstance(config, Mapping) else config
    taken.overrides = taken.settings(settings)
    if methods:
        added = taken.settings({"local.name": list(methods) if isinstance(methods, list | tuple) else [methods]})
        named = load_config(taken.config, taken.overrides).local.name
        # A run's own folder names them already.
        listed = [name for name in named if name not in ("none", *added["local.name"])]
        taken.overrides["local.name"] = listed + added["local.name"]
    _note_directions(taken)
    return taken


def _note_directions(taken: WithoutObjects) -> None:
    """Fill in `eval.lower_is_better` from the user's own metrics."""
    settings = written_settings(taken.config) | taken.overrides
    entries = [*as_list(settings.get("eval.metrics")), settings.get("eval.by")]
    if own := [entry.strip() for entry in entries if isinstance(entry, str) and IMPORT_PATH.fullmatch(entry.strip())]:
        from fedalign.training.metric_choices import lower_is_better

        listed = as_list(settings.get("eval.lower_is_better", []))
        with lending(taken.objects):
            if (lower := lower_is_better(own, listed)) != list(listed):
                taken.overrides["eval.lower_is_better"] = lower


def _edges(graph: Any) -> list[list[int]]:
    """The edges of a networkx graph. Nodes that are not numbered from 0 are the clients in the graph's own order."""
    if graph.is_directed() or any(not degree for _, degree in graph.degree):
        raise InputError("protocol.graph should be undirected and connected")
    nodes = sorted(graph) if set(graph) == set(range(len(graph))) else list(graph)
    client = {node: place for place, node in enumerate(nodes)}
    return [[client[first], client[second]] for first, second in graph.edges()]


def _is_pair(key: str, value: Any) -> bool:
    """Whether `value` is a training and a test set, and not two values to compare."""
    if key != "data.name" or not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return not any(isinstance(one, str) or callable(one) or (isinstance(one, tuple) and len(one) == 2) for one in value)


def _name(key: str, value: Any) -> str:
    name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    return name if re.fullmatch(r"[^\W\d]\w*", name) and not _is_pair(key, value) else key.partition(".")[0]
