"""Checkpoint what a user's strategy or part keeps on plain attributes, so that a resume does not lose it."""

import hashlib
import json
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedalign.clients.messages import State, decode, encode
from fedalign.errors import RunError
from fedalign.strategies.client_store import ClientStore
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.parts import RoundPart, UpdateStep
from fedalign.strategies.protocols import Gossip

# The run sets these itself, or checkpoints them in another way.
_THE_RUNS = {
    FedAvg: ("round", "nodes", "client_sizes", "send", "_pack"),
    RoundPart: ("memory", "storage_key"),
    Gossip: ("graph", "_average"),
}
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, OrderedDict, Counter)
}


class OwnAttributes(UpdateStep):
    """Saves each attribute of the user's `objects` that has changed since the run began, and restores it on a resume.

    It can save numbers, text, tensors, NumPy's arrays, ArrayRecords, the standard containers of those, and a module's
    weights. Any other value is lost, which is harmless if the next round assigns the attribute before it reads it.
    If the round uses the lost value, the run stops with an error that names the attribute.
    """

    storage_key = "attributes"

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.memory = _AttributeStore(objects)


def users_objects(strategy: FedAvg) -> dict[str, object]:
    """The strategy, its parts and the Flower strategies inside them, where their classes are a user's."""
    found: dict[str, Any] = {"strategy": strategy} | {f"part {one.storage_key}": one for one in strategy.round_parts}
    inner: Any = strategy.aggregator
    depth = 0
    while (inner := getattr(inner, "strategy", None)) not in (None, *found.values()):
        found[f"wrapped {(depth := depth + 1)}"] = inner
    return {key: one for key, one in found.items() if _package(one) not in ("fedalign", "flwr")}


class _AttributeStore(ClientStore):
    def __init__(self, objects: Mapping[str, object]) -> None:
        super().__init__()
        self._objects = objects
        self._first: dict[tuple[str, str], tuple[Any, object]] = {}

    def checkpoint(self) -> dict[str, State]:
        tensors, changed = State(), []
        for key, name, value in self._attributes():
            first, fingerprint = self._first.get((key, name), (None, None))
            if fingerprint != _fingerprint(value):
                # A container or a module that was edited in place is restored in place, since others may refer to it.
                in_place = value is first and isinstance(value, list | dict | set | deque | nn.Module)
                content = value.state_dict() if in_place and isinstance(value, nn.Module) else value
                if in_place and type(content) in (defaultdict, deque):
                    content = dict(content) if isinstance(content, dict) else list(content)
                try:
                    changed.append([key, name, in_place, _written(content, tensors)])
                except TypeError:
                    changed.append([key, name, False, {"lost": None}])
        text = torch.tensor(list(json.dumps(changed).encode()), dtype=torch.uint8)
        return {"changed": tensors | {"json": text}} if changed else {}

    def restore(self, parts: Mapping[str, State]) -> None:
        self._first = {(key, name): (value, _fingerprint(value)) for key, name, value in self._attributes()}
        tensors = parts.get("changed", {})
        for key, name, in_place, written in json.loads(bytes(tensors["json"].tolist())) if tensors else ():
            # With --allow-changed-code, the object or the attribute may be gone.
            if (owner := self._objects.get(key)) is None:
                continue
            held = vars(owner).get(name) if in_place else None
            is_lost = written == {"lost": None}
            value: Any = _Lost(f"{type(owner).__name__}.{name}") if is_lost else _read(written, tensors)
            if isinstance(held, nn.Module):
                held.load_state_dict(value)
            elif isinstance(held, list | deque | dict | set):
                held.clear()
                (held.extend if isinstance(held, list | deque) else held.update)(value)
            else:
                vars(owner)[name] = value

    def _attributes(self) -> Iterator[tuple[str, str, Any]]:
        for key, owner in self._objects.items():
            yield from ((key, name, value) for name, value in vars(owner).items() if not _is_the_runs(name, owner))


class _Lost:
    """Stands in for a value that no checkpoint could hold, and raises when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RunError(
            f"cannot resume, because {self._name} lasts from round to round and a checkpoint cannot hold its value; "
            "keep that state as numbers, tensors or arrays, or in lists and dicts of those"
        )

    __getattr__ = __call__ = __iter__ = __len__ = __getitem__ = __setitem__ = __contains__ = __eq__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __lt__ = __gt__ = __float__ = _refuse


def _is_the_runs(name: str, owner: object) -> bool:
    return any(isinstance(owner, kind) and name in names for kind, names in _THE_RUNS.items())


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _fingerprint(value: Any) -> object:
    """Something that changes when `value` does. A part is looked at by itself, so only its identity counts here."""
    if isinstance(value, list) and value and all(isinstance(one, RoundPart) for one in value):
        return list(map(id, value))
    if isinstance(value, RoundPart | Strategy) or _package(value) == "fedalign":
        return id(value)
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:
        # An open file or a lambda cannot be pickled, and hides nothing else in a container.
        items = value.items() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
        return id(value) if items is None else list(map(_fingerprint, items))


def _written(value: Any, tensors: State) -> Any:
    """`value` in a form for JSON, with its arrays added to `tensors`. Raises TypeError if it has no such form."""
    kind, key = type(value).__name__, str(len(tensors))
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) is Tensor and not (value.requires_grad or value.is_sparse):
        tensors[key] = value
        return {"tensor": [key, str(value.device)]}
    if type(value) is np.ndarray or isinstance(value, np.generic):
        tensors[key] = torch.from_numpy(np.array(value))
        return {"array" if kind == "ndarray" else "scalar": key}
    if type(value) is ArrayRecord:
        return {"record": _written(decode(value), tensors)}
    if type(value) is _COLLECTIONS.get(kind):
        return {kind: [_written(one, tensors) for one in (value.items() if isinstance(value, dict) else value)]}
    raise TypeError(kind)


def _read(written: Any, tensors: State) -> Any:
    """The inverse of `_written`."""
    if not isinstance(written, dict):
        return written
    [(kind, content)] = written.items()
    if kind == "tensor":
        return tensors[content[0]].to(content[1])
    if kind in ("array", "scalar"):
        return tensors[content].numpy()[() if kind == "scalar" else ...]
    if kind == "record":
        return encode(_read(content, tensors))
    items = [_read(one, tensors) for one in content]
    return _COLLECTIONS[kind](dict(items) if issubclass(_COLLECTIONS[kind], dict) else items)
