"""What the server and the clients send each other."""

import io
import math
import warnings
from collections.abc import Callable, Collection, Container, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedalign.masks import Anchors, ListedMask, Mask

State = dict[str, Tensor]

# The records of a message. The first three are Flower's own convention.
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
PATH_END = "path-end"
INITIAL = "initial"
KEPT_LOCAL = "kept-local"
SERVER_STATE = "server-state"
CLIENT_STATE = "client-state"
SENT = "sent"
HARDWARE = "hardware"
ACTIVATIONS = "activations"
MOMENTS = "moments"
RESULT = "result"
ENTRIES_READ = "entries-read"

EXAMPLES = "num-examples"
MOMENT_EXAMPLES = "moment-examples"
ROLL_CALL = "roll_call"

_NUMPY_FORMAT = "numpy.ndarray"
_Value = TypeVar("_Value")
_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord, RecordDict)


class TensorArray(Array):
    """An array that stays a tensor, on its device, until someone asks for its bytes. Flower's runtimes refuse it."""

    stype = _NUMPY_FORMAT
    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        self.__dict__["tensor"] = tensor

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return str(self.tensor.dtype).removeprefix("torch.")

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.tensor.shape)

    @property
    def data(self) -> bytes:  # type: ignore[override]
        return _encoded(self.tensor).data

    @property
    def encoded_bytes(self) -> int:
        return encoded_size(self.tensor.dtype, self.tensor.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy writes its memory straight into a worker's pipe.
        return _from_numpy, (self.tensor.cpu().contiguous().numpy(),)


def encode(state: Mapping[str, Tensor]) -> ArrayRecord:
    """The record that `ArrayRecord(state)` makes, with one copy instead of several."""
    return filled(ArrayRecord(), {name: _encoded(tensor) for name, tensor in state.items()})


def wrap(state: Mapping[str, Tensor]) -> ArrayRecord:
    """A record of `state`'s own tensors, for the embedded engine. They must not change while it is in use."""
    return filled(ArrayRecord(), {name: TensorArray(tensor) for name, tensor in state.items()})


def packer_of(record: ArrayRecord) -> Callable[[State], ArrayRecord]:
    """Return `wrap` or `encode`, whichever made `record`."""
    return wrap if isinstance(next(iter(record.values()), None), TensorArray) else encode


def filled(record: _Record, entries: Mapping[str, Any]) -> _Record:
    """Add valid `entries` to `record`, skipping Flower's checks, which take longer than a small client's training."""
    vars(record)["_data"].update(entries)
    return record


def encoded(record: ArrayRecord) -> ArrayRecord:
    """Return `record` with Flower's own arrays in place of any wrapped tensors."""
    return encode(decode(record)) if any(isinstance(array, TensorArray) for array in record.values()) else record


def decode(record: ArrayRecord) -> State:
    """Return tensors that share the memory of `record`. Copy a tensor before changing it."""
    arrays = dict(record.items())
    wrapped = {name: array.tensor for name, array in arrays.items() if isinstance(array, TensorArray)}
    if len(wrapped) == len(arrays):
        return wrapped
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: torch.from_numpy(_view(array)) for name, array in arrays.items()}


def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    """`content.array_records`, without Flower's checks at each use, which would slow a small client."""
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def record_bytes(record: ArrayRecord, without: Container[str] = ()) -> int:
    """The encoded size of the arrays in `record`, leaving out those named in `without`."""
    return sum(
        array.encoded_bytes if isinstance(array, TensorArray) else len(array.data)
        for name, array in record.items()
        if name not in without
    )


def part_record(storage_key: str, record: str) -> str:
    """The name in a message of a `record` that belongs to the part with this `storage_key`, such as a local method."""
    return f"{storage_key}/{record}"


def is_client_state(key: str) -> bool:
    """Whether the record named `key` holds state that a real client would keep, and that only the simulation sends."""
    return key == KEPT_LOCAL or key.endswith(f"/{CLIENT_STATE}")


def travelling_bytes(key: str, record: ArrayRecord, uncounted: Mapping[str, Container[str]]) -> int:
    """The bytes that a real federation would send for the `record` named `key`.

    `uncounted` gives, by record, the arrays that would not travel, such as kept-local weights.
    """
    return 0 if is_client_state(key) else record_bytes(record, uncounted.get(key, ()))


def retied(state: Mapping[str, _Value], tied: Mapping[str, str]) -> dict[str, _Value]:
    """Return `state` with each alias of a weight set to that weight. `tied` maps an alias to the weight's name."""
    return dict(state) | {alias: state[name] for alias, name in tied.items() if name in state}


def without_aliases(record: ArrayRecord, tied: Container[str]) -> ArrayRecord:
    """Return `record` with each tied weight under its first name alone."""
    return filled(ArrayRecord(), {name: array for name, array in record.items() if name not in tied})


def in_model_order(state: State, model: Mapping[str, Tensor]) -> State:
    """`state` in the order of `model`, then by name. A checkpoint keeps no order, and a sum depends on one."""
    return {name: state[name] for name in [*filter(state.__contains__, model), *sorted(state.keys() - model.keys())]}


def mask_entries(mask: Mask) -> dict[str, Any]:
    """What a message's ConfigRecord holds for `mask`, which must be a plain `Mask`, `Anchors` or a `ListedMask`."""
    if type(mask) not in (Mask, Anchors, ListedMask):
        raise TypeError(f"a {type(mask).__name__} travels as ListedMask.of(mask.frozen(weights), reverses=...)")
    entries: dict[str, Any] = {
        "mask-seed": mask.seed,
        "mask-ratio": float(mask.ratio),
        "mask-layers": "\n".join(mask.layers),
        "mask-reverses": mask.reverses,
    }
    if isinstance(mask, Anchors):
        entries["mask-norm"] = float(mask.norm)
    return entries | ({"mask-bits": list(mask.bits)} if isinstance(mask, ListedMask) else {})


def read_mask(config: Mapping[str, Any]) -> Mask | None:
    """The mask in a message's `config` record, if it has one."""
    if "mask-seed" not in config:
        return None
    fields = (
        config["mask-seed"],
        config["mask-ratio"],
        tuple(config["mask-layers"].splitlines()),
        config["mask-reverses"],
    )
    if "mask-norm" in config:
        return Anchors(*fields, config["mask-norm"])
    return ListedMask(*fields, tuple(config["mask-bits"])) if "mask-bits" in config else Mask(*fields)


class NotedEntries(dict[str, Any]):
    """A message's config entries. `read` holds the keys that were looked up, so that the server can name the rest."""

    def __init__(self, entries: Any) -> None:
        super().__init__(entries)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, `dict(entries)` and `**entries` look each key up.
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


class MethodEntries(NotedEntries):
    """For a local method, `items()` reads every key too. A client mod calls it merely to count the bytes."""

    def items(self) -> Any:
        self.read.update(self.keys())
        return super().items()


def note_reads(content: MutableMapping[str, Any], keys: Collection[str]) -> None:
    """Record in a reply's `content` that the config entries `keys` were read."""
    if keys:
        known = content[ENTRIES_READ]["keys"] if ENTRIES_READ in content else []
        content[ENTRIES_READ] = ConfigRecord({"keys": sorted({*known, *keys})})


def _encoded(tensor: Tensor) -> Array:
    values = tensor.detach().cpu().contiguous().numpy()
    data = b"".join((_npy_header(values.dtype.name, values.shape), values.reshape(-1).data))
    return Array(values.dtype.name, values.shape, _NUMPY_FORMAT, data)


def _from_numpy(values: np.ndarray) -> TensorArray:
    return TensorArray(torch.from_numpy(values))


def _view(array: Array) -> np.ndarray:
    header = _npy_header(array.dtype, tuple(array.shape))
    if not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)


@lru_cache(maxsize=4096)
def encoded_size(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return dtype.itemsize * math.prod(shape) + len(_npy_header(str(dtype).removeprefix("torch."), tuple(shape)))


@lru_cache(maxsize=4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return header.getvalue()
