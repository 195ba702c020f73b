"""Read weights as people save them, without running any code."""

import os
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.fusion.states import State

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net")
# DataParallel and Lightning modules prefix every name; torch.compile marks whichever part was compiled.
_WRAPPER_NAMES = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)(?:_orig_mod\.)+")


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> State:
    """Read a state from disk, on the CPU and with the model's own tensor names and dtypes.

    Args:
        path: A safetensors file, a `torch.save` file or a folder holding `model.safetensors`.
        model: The architecture that the state must fit, or InputError is raised. It is not changed.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        file = file / "model.safetensors"
    try:
        return _fitted(_unwrapped(_read(file)), model)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            opening = stream.read(9)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    try:
        # Safetensors opens with the length of a JSON header, whatever the file is called.
        if opening[4:] == b"\0\0\0\0{":
            return safetensors.torch.load_file(file)
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
            return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise InputError(
                f"holds a Python object ({refused[1]}), and loading it could run code; "
                "save the weights alone, with torch.save(model.state_dict(), path)"
            ) from None
        raise InputError("is not a safetensors file or a PyTorch state dict, or is damaged or cut short") from None


def _unwrapped(content: Any) -> Mapping[str, Tensor]:
    if not isinstance(content, Mapping):
        raise InputError(f"holds a {type(content).__name__}, not a state dict")
    for key in _WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unwrapped(content[key])
    tensors = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        keys = ", ".join(map(repr, list(content)[:8])) or "none"
        raise InputError(f"holds no weights, at the top or under 'state_dict' or 'model'; its keys are {keys}")
    return tensors


def _fitted(found: Mapping[str, Tensor], model: nn.Module) -> State:
    wanted = model.state_dict(keep_vars=True)
    found = _renamed(found, wanted)
    # Safetensors stores tied weights under only one of their names.
    tied = {id(wanted[name]): name for name in found if name in wanted}
    state = {}
    for name, target in wanted.items():
        source = name if name in found else tied.get(id(target))
        if source is None and name.endswith("num_batches_tracked"):
            state[name] = torch.zeros_like(target, device="cpu")
            continue
        if source is None:
            unknown = next((other for other in found if other not in wanted), None)
            raise InputError(f"lacks the model's tensor {name!r}" + (f", and has {unknown!r}" if unknown else ""))
        tensor = found[source].detach()
        if tensor.shape != target.shape:
            raise InputError(f"tensor {name!r} has shape {tuple(tensor.shape)}, the model's {tuple(target.shape)}")
        if isinstance(target, nn.Parameter) and not tensor.to(target.dtype).isfinite().all():
            raise InputError(f"tensor {name!r} has values that are not finite")
        if (twin := tied[id(target)]) != source and not torch.equal(tensor, found[twin]):
            raise InputError(f"tensors {name!r} and {twin!r} differ, but the model ties them together")
        state[name] = tensor.to(target.dtype, copy=True, memory_format=torch.contiguous_format)
    if extra := [name for name in found if name not in wanted]:
        raise InputError(f"has tensor {extra[0]!r}, which the model lacks")
    return state


def _renamed(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if found.keys() <= wanted.keys():
        return found
    own_names = {_WRAPPER_NAMES.sub("", name): name for name in wanted}
    renamed = {}
    for name, tensor in found.items():
        bare = _WRAPPER_NAMES.sub("", name)
        own = own_names.get(bare, bare)
        if own in renamed:
            raise InputError(f"has more than one tensor that could be {own!r}, among them {name!r}")
        renamed[own] = tensor
    return renamed
