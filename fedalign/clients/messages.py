"""What the server and the clients send each other."""

import io
import math
import warnings
from collections.abc import Callable, Container, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedalign.masks import ListedMask, Mask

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
_MOMENTS = "moments"
RESULT = "result"
_READ = "entries-read"

EXAMPLES = "num-examples"
_MOMENT_EXAMPLES = "moment-examples"
ROLL_CALL = "roll_call"

_NUMPY_FORMAT = "numpy.ndarray"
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
    def _encoded_bytes(self) -> int:
        return _encoded_size(self.tensor.dtype, self.tensor.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy writes its memory straight into a worker's pipe.
        return _from_numpy, (self.tensor.cpu().contiguous().numpy(),)


def encode(state: Mapping[str, Tensor]) -> ArrayRecord:
    """The record that `ArrayRecord(state)` makes, with one copy instead of several."""
    return _filled(ArrayRecord(), {name: _encoded(tensor) for name, tensor in state.items()})


def wrap(state: Mapping[str, Tensor]) -> ArrayRecord:
    """A record of `state`'s own tensors, for the embedded engine. They must not change while it is in use."""
    return _filled(ArrayRecord(), {name: TensorArray(tensor) for name, tensor in state.items()})


def _packer_of(record: ArrayRecord) -> Callable[[State], ArrayRecord]:
    """Whichever of `wrap` and `encode` makes records like this one."""
    return wrap if isinstance(next(iter(record.values()), None), TensorArray) else encode


def _filled(record: _Record, entries: Mapping[str, Any]) -> _Record:
    """`record` with `entries`, which must be valid. Flower's checks on them would outlast a small client's training."""
    vars(record)["_data"].update(entries)
    return record


def encoded(record: ArrayRecord) -> ArrayRecord:
    """`record` with Flower's own arrays."""
    return encode(decode(record)) if any(isinstance(array, TensorArray) for array in record.values()) else record


def decode(record: ArrayRecord) -> State:
    """Tensors that share the memory of `record`: copy one before changing it."""
    arrays = dict(record.items())
    wrapped = {name: array.tensor for name, array in arrays.items() if isinstance(array, TensorArray)}
    if len(wrapped) == len(arrays):
        return wrapped
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: torch.from_numpy(_view(array)) for name, array in arrays.items()}


def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    """`content.array_records`, without the checks that Flower repeats at each use. A small client would feel them."""
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def record_bytes(record: ArrayRecord, without: Container[str] = ()) -> int:
    """The size of the arrays in `record`, encoded, but for those named in `without`."""
    return sum(
        array._encoded_bytes if isinstance(array, TensorArray) else len(array.data)
        for name, array in record.items()
        if name not in without
    )


def slot_record(slot: str, record: str) -> str:
    """The name of a `record` of the local method whose storage key is `slot`."""
    return record if slot == "correction" else f"{slot}/{record}"


def reply_records(slot: str) -> tuple[str, str]:
    """The names in a reply of what the method whose storage key is `slot` keeps, and of what it sends."""
    # SCAFFOLD's variate has always come back as "client-state".
    return ("kept", CLIENT_STATE) if slot == "correction" else (f"{slot}/{CLIENT_STATE}", f"{slot}/{SENT}")


def in_model_order(state: State, model: Mapping[str, Tensor]) -> State:
    """`state` in the order of `model`, then by name. A checkpoint keeps no order, and a sum depends on one."""
    return {name: state[name] for name in [*filter(state.__contains__, model), *sorted(state.keys() - model.keys())]}


def mask_entries(mask: Mask) -> dict[str, Any]:
    """What a message's ConfigRecord holds for `mask`, which must be a plain `Mask` or a `ListedMask`."""
    if type(mask) not in (Mask, ListedMask):
        raise TypeError(f"a {type(mask).__name__} travels as ListedMask.of(mask.frozen(weights), reverses=...)")
    return {
        "mask-seed": mask.seed,
        "mask-ratio": float(mask.ratio),
        "mask-layers": "\n".join(mask.layers),
        "mask-reverses": mask.reverses,
    } | ({"mask-bits": list(mask.bits)} if isinstance(mask, ListedMask) else {})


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
    return ListedMask(*fields, tuple(config["mask-bits"])) if "mask-bits" in config else Mask(*fields)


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
def _encoded_size(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return dtype.itemsize * math.prod(shape) + len(_npy_header(str(dtype).removeprefix("torch."), tuple(shape)))


@lru_cache(maxsize=4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return header.getvalue()
