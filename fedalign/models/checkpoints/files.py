"""Read what a checkpoint file holds, without running any code."""

import json
import pickle
import re
import types
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedalign.errors import InputError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net")
_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_parameter")


def checkpoint_file(path: Path) -> Path:
    """`path`, or for a folder its `model.safetensors`, else its index of shards, or what else its library saved."""
    if not path.is_dir():
        return path
    whole = path / "model.safetensors"
    others = (path / name for name in ("pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"))
    files = (whole, *sorted(path.glob("*.safetensors.index.json")), *others)
    return next((file for file in files if file.exists()), whole)


def read_weights(file: Path) -> Mapping[str, Tensor] | list[Tensor]:
    """The tensors in `file` by name, or in order if it gives them no names."""
    if file.name.endswith(".index.json"):
        return _shards(file)
    passed_over: list[str] = []
    try:
        with file.open("rb") as stream:
            content = _read(file, stream, passed_over)
    except Exception as error:
        if (isinstance(error, OSError) and not file.is_file()) or isinstance(error, PermissionError):
            raise InputError(f"cannot be read: {error.strerror}") from None
        if not passed_over:
            raise InputError("is not a safetensors, PyTorch or npz file, or is damaged or cut short") from None
        content = None
    if isinstance(content, list) and content and all(isinstance(item, Tensor) for item in content):
        return content
    try:
        return _unwrapped(content)
    except InputError:
        if not passed_over:
            raise
        raise InputError(
            f"holds a Python object ({passed_over[0]}), and loading it could run code; "
            "save the weights alone, with torch.save(model.state_dict(), path)"
        ) from None


def _read(file: Path, stream: IO[bytes], passed_over: list[str]) -> Any:
    opening = stream.read(9)
    # Safetensors opens with the length of a JSON header, whatever the file is called.
    if opening[4:] == b"\0\0\0\0{":
        return safetensors.torch.load_file(file)
    if opening.startswith(b"PK") and all(name.endswith(".npy") for name in zipfile.ZipFile(stream).namelist()):
        with np.load(file, allow_pickle=False) as arrays:
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        unnamed = all(re.fullmatch(r"arr_\d+", name) for name in tensors)
        return [tensors[f"arr_{place}"] for place in range(len(tensors))] if unnamed else tensors
    with warnings.catch_warnings(action="ignore"):
        try:
            stream.seek(0)
            return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # PyTorch's reader of its format before 1.6 does more than unpickle, so it stays restricted.
            if not opening.startswith(b"PK"):
                passed_over += re.findall(r"GLOBAL (\S+)", str(error))[:1]
                raise
            stream.seek(0)
            return torch.load(stream, map_location="cpu", pickle_module=_inert_pickle(passed_over), weights_only=False)


def _shards(index: Path) -> Mapping[str, Tensor]:
    try:
        places = {name: index.with_name(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError("should be JSON whose weight_map gives each tensor a file in the same folder") from None
    shards = {}
    for file in dict.fromkeys(places.values()):
        try:
            shards[file] = safetensors.torch.load_file(file)
        except (OSError, safetensors.SafetensorError):
            raise InputError(f"its shard {file.name} is missing, damaged or not a safetensors file") from None
    if lost := [name for name, file in places.items() if name not in shards[file]]:
        raise InputError(f"its shard {places[lost[0]].name} lacks tensor {lost[0]!r}")
    return {name: shards[file][name] for name, file in places.items()}


def _unwrapped(content: Any) -> Mapping[str, Tensor]:
    if not isinstance(content, Mapping):
        raise InputError(f"holds a {type(content).__name__}, not a state dict")
    for key in _WRAPPER_KEYS:
        # A key such as "model" may hold settings instead.
        with suppress(InputError):
            return _unwrapped(content.get(key))
    tensors = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        keys = ", ".join(map(repr, list(content)[:8])) or "none"
        raise InputError(f"holds no weights, at the top or under 'state_dict' or 'model'; its keys are {keys}")
    return tensors


def _inert_pickle(passed_over: list[str]) -> types.ModuleType:
    """A `pickle` that builds tensors and containers, and imports nothing. Other names go to `passed_over`."""

    class Inert(dict[Any, Any]):
        """Stands in for any class, function or object. It keeps a mapping's items, which may be the weights."""

        def __new__(cls, *_: Any, **__: Any) -> "Inert":
            return super().__new__(cls)

        def ignore(*_: Any, **__: Any) -> None: ...

        __init__ = __setstate__ = append = extend = add = ignore
        __hash__ = object.__hash__  # type: ignore[assignment]

        def __call__(self, *_: Any, **__: Any) -> "Inert":
            return Inert()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            if module == "torch._utils" and name in _REBUILDERS:
                # A fresh function, since a pickle can set attributes on whatever it is given.
                return lambda *arguments: getattr(torch._utils, name)(*arguments)
            passed_over.append(f"{module}.{name}")
            return Inert

    module = types.ModuleType("inert_pickle")
    vars(module)["Unpickler"] = Unpickler
    return module
