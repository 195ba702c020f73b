"""Read a checkpoint's tensors and its description, without running any code."""

import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedalign.data.description import METADATA_KEY, Description, parse_description, read_description
from fedalign.errors import InputError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net")
_LISTED = 4
_HOLDS_OBJECTS = (
    "holds a Python object ({}), and loading it could run code; "
    "save the weights alone, with torch.save(model.state_dict(), path)"
)


def checkpoint_file(path: Path) -> Path:
    """The file of weights that `path` stands for: itself, or the file or the index of shards in that folder."""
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
    try:
        file.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    loaders: dict[str, Callable[[Path], Any]] = {".safetensors": safetensors.torch.load_file, ".npz": _load_npz}
    # Neither torch.save nor safetensors holds a file to a suffix, so the other loaders get a turn.
    for load in dict.fromkeys([loaders.get(file.suffix.lower(), _load_pytorch), *loaders.values(), _load_pytorch]):
        try:
            return load(file)
        except (InputError, MemoryError):
            raise
        except Exception:  # damaged files fail in many ways
            continue
    raise InputError("is not a safetensors, PyTorch or npz file, or is damaged or cut short")


def _load_npz(file: Path) -> Mapping[str, Tensor] | list[Tensor]:
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    is_unnamed = all(re.fullmatch(r"arr_\d+", name) for name in tensors)
    return [tensors[f"arr_{place}"] for place in range(len(tensors))] if is_unnamed else tensors


def _load_pytorch(file: Path) -> Mapping[str, Tensor] | list[Tensor]:
    """Load with `weights_only`. Each class that PyTorch refuses, such as argparse's Namespace, gets a stand-in."""
    stand_ins: dict[str, type] = {}
    while True:
        try:
            allowed = torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()])
            with allowed, warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
                content = torch.load(stream, map_location="cpu", weights_only=True)
            break
        except pickle.UnpicklingError as error:
            _add_stand_ins(stand_ins, str(error), file)
    if isinstance(content, list) and content and all(isinstance(item, Tensor) for item in content):
        return content
    try:
        return _unwrapped(content)
    except InputError:
        if not stand_ins:
            raise
        raise InputError(_HOLDS_OBJECTS.format(", ".join(sorted(stand_ins)[:_LISTED]))) from None


def _add_stand_ins(stand_ins: dict[str, type], refusal: str, file: Path) -> None:
    """Answer PyTorch's `refusal` of `file` with more stand-ins, or raise if there is no answer."""
    named, is_zip = re.search(r"GLOBAL (\S+)", refusal), zipfile.is_zipfile(file)
    if not named and not is_zip:
        raise ValueError(refusal)
    if "Unsupported operand" in refusal:
        raise InputError(
            "has a pickle_protocol that PyTorch cannot load safely; if you trust it, save it again with "
            "torch.save(torch.load(path, weights_only=False), new_path)"
        )
    if named and is_zip and not stand_ins:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins |= {name: type(name, (_StandIn,), {}) for name in {*names, named[1]}}
    elif found := [name for name, kind in stand_ins.items() if "SETITEM" in refusal and repr(kind) in refusal]:
        stand_ins[found[0]] = _MappingStandIn
    else:
        raise InputError(_HOLDS_OBJECTS.format(named[1] if named else "that PyTorch refuses"))


class _StandIn(list[Any]):
    """Takes the place of a class or a function in a checkpoint, and does nothing."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...

    __hash__ = object.__hash__  # type: ignore[assignment]


class _MappingStandIn:
    """Takes the place of a subclass of dict, whose items may be the weights."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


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


def run_folder_of(path: Path) -> Path | None:
    """The run that `path` is, or whose model or client model it is."""
    folder = path if path.is_dir() else path.parent.parent if path.parent.name == "clients" else path.parent
    is_own = path.is_dir() or path.parent != folder or path.name in ("model.safetensors", "ema.safetensors")
    return folder if is_own and (folder / "config.toml").is_file() and (folder / "summary.json").is_file() else None


def description_with(path: Path) -> Description | None:
    """As much as is known of the checkpoint at `path`: from its own metadata, its run, or its library's config."""
    path = path.expanduser().absolute()
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        if text := (file.metadata() or {}).get(METADATA_KEY):
            return parse_description(text, path)
    if run := run_folder_of(path):
        # Imported late, since the migrations build on this package.
        from fedalign.runs.migrations.descriptions import known_of_old_run

        return read_description(run) or known_of_old_run(run)
    if not path.is_dir() and not path.name.startswith(("model.", "pytorch_model.", "adapter_")):
        return None
    folder = path if path.is_dir() else path.parent
    return read_description(folder) or _of_library_folder(folder)


def _of_library_folder(folder: Path) -> Description | None:
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        names = config.get("id2label") or config.get("label_names")
        if names:
            return Description(
                classes=[names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
            )
    return None
