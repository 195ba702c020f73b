"""What the server and the clients send each other."""

import io
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord
from torch import Tensor

from fedalign.masks import Mask

State = dict[str, Tensor]

# The records of a message. The first three are Flower's own convention.
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
PATH_END = "path-end"
INITIAL = "initial"
SERVER_STATE = "server-state"
CLIENT_STATE = "client-state"
ACTIVATIONS = "activations"
RESULT = "result"

EXAMPLES = "num-examples"
ROLL_CALL = "roll_call"

_NUMPY_FORMAT = "numpy.ndarray"


def encode(state: Mapping[str, Tensor]) -> ArrayRecord:
    """The record that `ArrayRecord(state)` makes, with one copy instead of several."""
    record = ArrayRecord()
    for name, tensor in state.items():
        values = tensor.detach().cpu().contiguous().numpy()
        data = b"".join((_npy_header(values.dtype.str, values.shape), values.reshape(-1).data))
        record[name] = Array(values.dtype.name, values.shape, _NUMPY_FORMAT, data)
    return record


def decode(record: ArrayRecord) -> State:
    """Tensors that share the record's bytes: copy one before changing it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: torch.from_numpy(_view(array)) for name, array in record.items()}


def record_bytes(record: ArrayRecord) -> int:
    return sum(len(array.data) for array in record.values())


def mask_entries(mask: Mask) -> dict[str, Any]:
    return {
        "mask-seed": mask.seed,
        "mask-ratio": float(mask.ratio),
        "mask-layers": "\n".join(mask.layers),
        "mask-reverses": mask.reverses,
    }


def read_mask(config: ConfigRecord) -> Mask | None:
    entries: dict[str, Any] = dict(config)
    if "mask-seed" not in entries:
        return None
    layers = tuple(entries["mask-layers"].splitlines())
    return Mask(entries["mask-seed"], entries["mask-ratio"], layers, entries["mask-reverses"])


def _view(array: Array) -> np.ndarray:
    header = _npy_header(np.dtype(array.dtype).str, tuple(array.shape))
    if not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)


@lru_cache(maxsize=4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()
