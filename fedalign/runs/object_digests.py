"""Digest a user's Python object: its code, its attributes, and all that the code is seen to read."""

import dis
import hashlib
import inspect
import io
import itertools
import logging
import os
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fedalign.util.secrets import is_secret_name

UNREADABLE = "unreadable"
"""In place of a digest, for a value whose state Python does not show."""

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, np.generic, torch.dtype, type(...))
_WITHOUT_EFFECT = (type(threading.Lock()), type(threading.RLock()), logging.Logger, type(os.environ))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_GROWING_METHODS = ("append", "extend", "insert", "update", "add")
_FILE_WRITING = ("w", "a", "wb", "ab", "write_text", "write_bytes", "save", "savez", "savefig", "to_csv", "touch")


def is_library(file: Path) -> bool:
    """Whether `file` belongs to Python or to an installed package."""
    return any(file.is_relative_to(folder) for folder in _LIBRARIES)


def digest_of(value: Any) -> str:
    """The `digest` of a `Dependencies` of `value`."""
    return Dependencies(value).digest


class Dependencies:
    """What the behaviour of `value` depends on, as far as its attributes and the user's code in it show.

    Attributes:
        digest: Covers the code, the attributes, and the globals and closures that the code reads. It is the same in
            every process of one Python version. Comments do not count, nor does a container that is only written to.
        constants: The global data that the code reads and never writes to, by module and name.
        imports: The modules that the code imports as it runs.
    """

    def __init__(self, value: Any, *, with_code: bool = True) -> None:
        self._with_code = with_code
        self._seen: dict[int, tuple[int, Any]] = {}
        self._texts: set[str] = set()
        self._literals: set[str] = set()
        self._outputs: set[str] = set()
        self._written: set[str] = set()
        self._unreadable: set[str] = set()
        self._reads_environment = False
        self.constants: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.digest = self._digest(value)
        self.constants = {name: one for name, one in self.constants.items() if name not in self._written}

    def outside_inputs(self) -> dict[str, str]:
        """A digest of each file and environment variable that the object names, and what could not be digested."""
        inputs = dict.fromkeys(self._unreadable, UNREADABLE)
        texts = self._texts - self._outputs
        folders = [text for text in texts if os.path.isdir(text)]  # noqa: PTH112  (never raises)
        joined = (f"{folder}/{name.lstrip('/')}" for folder in folders for name in self._literals - self._outputs)
        for name in filter(os.path.isfile, itertools.chain(texts, joined)):
            inputs[f"the file {name}"] = _file_digest(name)
        for name in texts if self._reads_environment else ():
            if name.isidentifier() and not is_secret_name(name) and (name.isupper() or name in os.environ):
                inputs[f"the environment variable {name}"] = digest_of(os.environ.get(name))
        return inputs

    def _digest(self, root: Any) -> str:
        digest, waiting = hashlib.sha256(), [root]
        while waiting:
            value = waiting.pop()
            if (text := self._as_text(value)) is None:
                # Whether equal tuples are one object is the interpreter's choice, so it must not count.
                if not isinstance(value, tuple):
                    # Holding the value keeps its id from being used again.
                    self._seen[id(value)] = len(self._seen), value
                members = self._members(value)
                waiting += reversed(members)
                text = f"{len(members)} members"
            digest.update(f"{text}\0".encode(errors="replace"))
        return digest.hexdigest()[:16]

    def _as_text(self, value: Any) -> str | None:
        """The text to digest for `value`, or None if its members are to be digested."""
        if isinstance(value, _PLAIN):
            self._texts |= {str(value)} if isinstance(value, str | PurePath) else set()
            return repr(value)
        if id(value) in self._seen:
            return f"object {self._seen[id(value)][0]} again"
        if isinstance(value, _WITHOUT_EFFECT):
            return type(value).__name__
        if isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value) or value.is_meta:
                return "no values"
            raw = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
            return f"{value.dtype} {value.shape} {value.requires_grad} {hashlib.sha256(raw.data).hexdigest()}"
        if isinstance(value, np.ndarray) and value.dtype != object:
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        return None

    def _members(self, value: Any) -> list[Any]:
        if isinstance(value, set | frozenset):
            return sorted(value, key=lambda item: repr(item) if isinstance(item, _PLAIN) else _sort_key(item))
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, Mapping):
            return [item for item in value.items() if not _is_secret_item(*item)]
        if isinstance(value, ModuleType):
            return [_public(vars(value)) if self._with_code and _is_users(value.__name__) else None]
        if isinstance(value, type):
            if self._with_code and _is_users(value.__module__):
                return [value.__bases__, _public(vars(value))]
            return [value.__name__.encode()]
        if isinstance(value, FunctionType):
            if self._with_code and _is_users(value.__globals__.get("__name__")):
                return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), self._read_by(value)]
            return [value.__name__.encode(), getattr(value, "__wrapped__", None)]
        if isinstance(value, CodeType):
            return [value.co_code, " ".join(value.co_names).encode(), value.co_consts]
        return self._state(value)

    def _state(self, value: Any) -> list[Any]:
        """The members of an instance: for most, what pickle would store."""
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
            return [value.__wrapped__]
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            return [] if value.closed or value.writable() else [getattr(value, "name", None)]
        with suppress(Exception):
            state = value.__reduce_ex__(4)
            if isinstance(state, str):
                return [state.encode()]
            return [*state[:3], *(list(items or ()) for items in state[3:5])]
        if not (attributes := getattr(value, "__dict__", None)):
            self._unreadable.add(f"a {type(value).__name__} that the code reads")
        return [type(value), attributes]

    def _read_by(self, function: FunctionType) -> list[tuple[bytes, Any]]:
        """The globals and the closure's variables that `function` reads."""
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        closure = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                closure[name] = cell.cell_contents
        module = function.__globals__.get("__name__")
        # In the source, `log[0].append` and `log.count += 1` begin where `log` does.
        writes = {_start(step) for step in steps if _is_write(step)}
        file_writes = {_start(step)[0] for step in steps if step.argval in _FILE_WRITING}
        read = {}
        for step in steps:
            name, value = step.argval, None
            scope = closure if step.opname == "LOAD_DEREF" else function.__globals__
            if step.opname == "LOAD_CONST" and isinstance(name, str):
                self._literals.add(value := name)
            elif step.opname == "LOAD_GLOBAL" and name == "__file__" and name in scope:
                self._texts.add(str(Path(scope[name]).parent))
            elif step.opname == "IMPORT_NAME":
                self.imports |= {name, *(f"{name}.{other}" for other in names if other.isidentifier())}
            elif step.opname == "STORE_GLOBAL" or (
                # A tensor's `add` changes nothing.
                step.opname in _LOADS and _start(step) in writes and not isinstance(scope.get(name), torch.Tensor)
            ):
                self._written.add(f"{module}.{name}")
            elif step.opname in _LOADS and name in scope:
                value = read[f"{module}.{name}"] = scope[name]
            elif step.opname == "LOAD_GLOBAL" and name in ("globals", "eval"):
                self._unreadable.add(f"what {function.__name__} reads through {name}()")
            if isinstance(value, str | PurePath) and _start(step)[0] in file_writes:
                self._outputs.add(str(value))
        self._reads_environment |= not names.isdisjoint(("environ", "getenv"))
        read = {name: one for name, one in _with_attributes(read, names).items() if not _is_secret_item(name, one)}
        self.constants |= {name: one for name, one in read.items() if not isinstance(one, type | FunctionType)}
        # A script is `__mp_main__` in a worker, so the module's name must not count.
        return [(name.rpartition(".")[2].encode(), one) for name, one in read.items()]


def _with_attributes(read: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """`read`, with each module replaced by its attributes that the code `names`, if it is one of the user's."""
    found = {name: value for name, value in read.items() if not isinstance(value, ModuleType)}
    modules = [value for value in read.values() if isinstance(value, ModuleType)]
    for module in modules:
        if module is sys and "argv" in names:
            found["sys.argv"] = sys.argv
        members = _public(vars(module)) if _is_users(module.__name__) else {}
        for name in sorted(members.keys() if names & {"getattr", "vars"} else members.keys() & names):
            if not isinstance(members[name], ModuleType):
                found[f"{module.__name__}.{name}"] = members[name]
            elif members[name] not in modules:
                modules.append(members[name])
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _public(members: Mapping[str, Any]) -> dict[str, Any]:
    """The members of a class or a module, without Python's own bookkeeping."""
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
    }


def _sort_key(item: Any) -> str:
    """An order for a set's items that is the same in every process, wherever they can be told apart."""
    return item.__qualname__ if isinstance(item, type | FunctionType) else repr(item).partition(" at 0x")[0]


def _is_secret_item(name: Any, value: Any) -> bool:
    """Whether `value` is a secret, whose digest should not be stored. A plain `token` may be part of a text."""
    is_named = isinstance(name, str) and name.rpartition(".")[2].lower() != "token" and is_secret_name(name)
    return is_named and isinstance(value, str)


def _is_write(step: dis.Instruction) -> bool:
    is_growth = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _GROWING_METHODS
    return is_growth or step.opname in ("STORE_SUBSCR", "STORE_ATTR")


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _is_users(module: str | None) -> bool:
    if module in (None, "__main__", "__mp_main__"):
        return True
    if str(module).partition(".")[0] in ("fedalign", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(str(module).partition(".")[0]), "__file__", None)
    file = getattr(sys.modules.get(str(module)), "__file__", None) or file
    return file is None or not is_library(Path(file))


def _file_digest(name: str) -> str:
    try:
        with Path(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return UNREADABLE
