"""Notice when the user's own code, which a config names by import path, has changed."""

import ast
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

from fedalign.config import Config
from fedalign.config.base import as_list
from fedalign.config.identity import effective_settings
from fedalign.errors import InputError
from fedalign.runs.object_digests import Dependencies, is_library
from fedalign.util import objects
from fedalign.util.imports import load_object

Digests = dict[str, str]
_DATA = (bool, int, float, str, tuple, list, dict, set, np.ndarray, np.generic, torch.Tensor)

# For each plug-in, its modules' files and digests as they were when this process imported it.
_loaded: dict[str, dict[str, tuple[Path, str]]] = {}
_keeps_loaded_code = False
# The digest that each global had when this worker first looked. The runs that it trains may change them later.
_first_globals: Digests = {}


def plugin_digests(config: Config) -> Digests:
    """A digest of each module that `config` names, and of each of the user's own that those import, by its name.

    Comments and layout do not count. Of a script or a notebook, only the named function or class counts.
    """
    digests = {}
    for key, path in import_paths(config):
        found, module = load_object(path, key), path.partition(":")[0]
        if path.startswith(objects.PREFIX):
            digests[f"the object {path.removeprefix(objects.PREFIX)}"] = objects.find(path, key).digest
            continue
        if module == "__main__":
            digests[path] = hashlib.sha256("".join(_sources(found)).encode()).hexdigest()[:16]
            continue
        if path not in _loaded:
            _loaded[path] = {}
            for name in (module, getattr(found, "__module__", None) or module):
                _follow(name, _loaded[path], named=True)
        digests |= {name: digest for name, (_, digest) in _loaded[path].items()}
    return dict(sorted(digests.items()))


def plugin_inputs(config: Config) -> Digests:
    """A digest of each global, file and environment variable that the user's code in `config` is seen to read."""
    inputs: Digests = {}
    # The data is known by its content, wherever a factory gets it.
    paths = [(key, path) for key, path in import_paths(config) if key != "data.name"]
    for key, path in paths:
        if path.startswith(objects.PREFIX):
            inputs |= objects.find(path, key).inputs
            continue
        found = Dependencies(load_object(path, key))
        inputs |= outside_inputs(found)
        if path.startswith("__main__:"):
            inputs[f"what {path} reads"] = found.digest
        else:
            # The module's source does not show a value that it read from elsewhere, or that a script has set.
            inputs |= {name: Dependencies(one, with_code=False).digest for name, one in found.constants.items()}
    if paths:
        arguments = [value for key, value in effective_settings(config).items() if "args." in key]
        inputs |= Dependencies(arguments).outside_inputs()
    return dict(sorted(inputs.items()))


def plugin_globals(config: Config) -> Digests:
    """A digest of each global that the user's code in `config` reads: of its value if it is data, else of its type."""
    digests = {}
    for key, path in import_paths(config):
        for name, value in Dependencies(load_object(path, key)).constants.items() if key != "data.name" else ():
            kept = value if isinstance(value, _DATA) else type(value).__name__
            digests[name.replace("__mp_main__", "__main__")] = Dependencies(kept, with_code=False).digest
    # A worker has a command line of its own.
    digests.pop("sys.argv", None)
    return digests


def check_globals(expected: Mapping[str, str], config: Config) -> None:
    """Refuse to train in this worker if its `plugin_globals` are not those `expected`, which are its parent's."""
    for name, digest in plugin_globals(config).items() if expected else ():
        if _first_globals.setdefault(name, digest) != expected.get(name, _first_globals[name]):
            raise InputError(
                f"{name} has another value in a worker, which imports its module afresh and misses what a script has "
                "set. Pass the value as an argument, as in local.args or model.args"
            )


def outside_inputs(found: Dependencies) -> Digests:
    """The `outside_inputs` of `found`, and a digest of each of the user's modules that its code imports as it runs."""
    modules: dict[str, tuple[Path, str]] = {}
    for name in found.imports:
        _follow(name, modules)
    return found.outside_inputs() | {f"the code of {name}": digest for name, (_, digest) in modules.items()}


def changed_plugins(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The modules whose digest is not what it was `before`, as text; empty if there are none."""
    edited = [name for name, digest in now.items() if before.get(name, digest) != digest]
    return ", ".join(edited or sorted(before.keys() ^ now.keys()))


def forget_edited_plugins() -> None:
    """Unload each plug-in that was edited since this process imported it, as happens beside a notebook."""
    if _keeps_loaded_code:
        return
    for path, modules in list(_loaded.items()):
        if any(not file.is_file() or _digest(file.read_bytes()) != digest for file, digest in modules.values()):
            del _loaded[path]
            for name, (file, _) in modules.items():
                if not is_library(file):
                    sys.modules.pop(name, None)
                    # Python trusts its compiled copy of a file with the same size and the same second.
                    with suppress(OSError):
                        Path(importlib.util.cache_from_source(str(file))).unlink()


def keep_loaded_plugins() -> None:
    """Never import a plug-in again in this process, so that all cells of a comparison run the same code."""
    global _keeps_loaded_code
    _keeps_loaded_code = True


def import_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Each import path in `config`, after the key that holds it."""
    values = ((key, value) for key in objects.IMPORTABLE_KEYS for value in as_list(attrgetter(key)(config)))
    return ((key, value) for key, value in values if isinstance(value, str) and ":" in value)


def _follow(name: str, found: dict[str, tuple[Path, str]], *, named: bool = False) -> None:
    """Add the module `name` to `found`, with the user's modules that it imports. A library counts only if `named`."""
    file = None if name in found or name.partition(".")[0] in ("fedalign", "__main__") else _file_of(name)
    if file is None or (is_library(file) and not named):
        return
    source = file.read_bytes()
    found[name] = file, _digest(source)
    # Importing a module runs its packages' __init__ first.
    for depth in range(1, name.count(".") + 1):
        _follow(name.rsplit(".", depth)[0], found)
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    for node in [] if is_library(file) else ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _follow(alias.name, found)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for imported in (base, *(f"{base}.{alias.name}" for alias in node.names)):
                _follow(imported, found)


def _file_of(name: str) -> Path | None:
    """The source file of the module `name`. Nothing is imported, so the answer does not depend on what has run."""
    top, *inner = name.split(".")
    files = []
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or []]
            files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
            files = files if inner else [Path(spec.origin or "")]
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


def _parse(source: bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Constant(source)


# Every run checks every plug-in that its process has loaded, and parsing them all again can take seconds.
@lru_cache(maxsize=1024)
def _digest(source: bytes) -> str:
    return hashlib.sha256(ast.unparse(_parse(source)).encode()).hexdigest()[:16]


def _sources(found: object) -> Iterator[str]:
    """The source of a function or a class, and of each method, since a notebook keeps the source of functions only."""
    classes = [kind for kind in getattr(found, "__mro__", []) if kind.__module__ in ("__main__", "__mp_main__")]
    for part in (found, *(member for kind in classes for member in vars(kind).values() if inspect.isfunction(member))):
        with suppress(OSError, TypeError):
            yield inspect.getsource(part)  # type: ignore[arg-type]
