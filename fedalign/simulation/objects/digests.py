"""Tell whether an object is the one that a run began with, by its code and its settings."""

import dis
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from fedalign.runs.plugins import _is_library

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONSTANT = (*_PLAIN, tuple, type, FunctionType, partial, np.generic)
_MUTABLE = (dict, list, set, Namespace, SimpleNamespace, np.ndarray, torch.Tensor, torch.nn.Module)
_GROWING = ("append", "extend", "insert", "update", "setdefault", "add")


def digest_of(value: Any) -> str:
    """A digest of the user's code in `value`, its attributes, and the values and functions that the code reads.

    It is the same in every process of one Python version. Comments and layout do not count. Nor does a container
    outside `value` that the code writes to, as when a script collects its results.
    """
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(f"{part}\0".encode(errors="replace"))
    return digest.hexdigest()[:16]


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, (*_PLAIN, Path, np.generic, torch.dtype)):
        yield repr(value)
    elif isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
        yield "lazy"
    elif isinstance(value, torch.Tensor):
        raw = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
        yield f"{value.dtype} {value.shape} {value.requires_grad} {hashlib.sha256(raw.data).hexdigest()}"
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, set | frozenset):
        yield from sorted(map(digest_of, value))
    elif isinstance(value, tuple | list | Mapping):
        if isinstance(value, tuple) or id(value) not in seen:
            # Holding it keeps its id from being used again.
            seen[id(value)] = value
            yield f"{len(value)} items"
            for item in value.items() if isinstance(value, Mapping) else value:
                yield from _parts(item, seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        for member in _members(value):
            yield from _parts(member, seen)


def _members(value: Any) -> list[Any]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.ismodule(value) or (isinstance(value, type | FunctionType) and not _is_users(value)):
        return [value.__name__, getattr(value, "__wrapped__", None) if callable(value) else None]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _read_by(value)]
    if isinstance(value, type):
        members = {name: one for name, one in vars(value).items() if callable(one) or not name.startswith("__")}
        return [value.__bases__, members]
    return [type(value), getattr(value, "__dict__", None)]


def _read_by(function: FunctionType) -> dict[str, Any]:
    """The settings, tensors, functions and classes that `function` takes from around it, and does not write to."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    around = {name: function.__globals__[name] for name in names if name in function.__globals__}
    around |= inspect.getclosurevars(function).nonlocals
    # In the source, `log[0].append` and `log.count += 1` begin where `log` does.
    writes = {_start(step) for step in steps if _is_write(step)}
    written = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and _start(step) in writes}
    return {
        name: value
        for name, value in around.items()
        if isinstance(value, _CONSTANT)
        or (name not in written and (isinstance(value, _MUTABLE) or is_dataclass(value)))
    }


def _is_write(step: dis.Instruction) -> bool:
    is_growth = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _GROWING
    return is_growth or step.opname in ("STORE_SUBSCR", "STORE_ATTR")


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else None


def _is_users(code: Any) -> bool:
    module = code.__module__ or "__main__"
    if module.partition(".")[0] in ("fedalign", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or file is None or not _is_library(Path(file))
