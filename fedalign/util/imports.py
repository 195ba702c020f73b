"""Import optional libraries, and a user's own code from a "package.module:name" path."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from fedalign.errors import InputError
from fedalign.seeding import seeded_globals
from fedalign.util import objects


def require(module: str, feature: str, package: str | None = None) -> None:
    """Refuse `feature` unless `module` is installed. `package` is its name for pip, if that differs."""
    if not importlib.util.find_spec(module):
        raise InputError(f"{feature} needs {package or module}: pip install {package or module}")


def load_object(path: str, key: str) -> Any:
    """Import `path`, also looking in the working directory. `key` is the setting to name in an error."""
    if path.startswith(objects.PREFIX):
        return objects.find(path, key).value
    module_name, _, attribute = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if module_name not in sys.modules:
        importlib.invalidate_caches()
    try:
        # Code that draws as it is imported must not depend on which process loads it, or when.
        with seeded_globals(0, "data import"):
            module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"{key}: cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InputError(f"{key}: module {module_name!r} has no {attribute!r}") from None


def accepted_arguments(
    factory: Callable[..., Any], offered: Mapping[str, Any], *, through_kwargs: Iterable[str] = ()
) -> dict[str, Any]:
    """The `offered` arguments that are set and that `factory` names. Its `**kwargs` take those in `through_kwargs`."""
    parameters = inspect.signature(factory).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names.update(through_kwargs)
    return {name: value for name, value in offered.items() if name in names and value is not None}


def construct(factory: Callable[..., Any], options: Mapping[str, Any], key: str) -> Any:
    """`factory(**options)`. Options that it refuses are bad input in the setting `key`."""
    try:
        return factory(**options)
    except (TypeError, ValueError) as error:
        name = getattr(getattr(factory, "func", factory), "__name__", factory)
        raise InputError(f"{key}: cannot make {name}: {error}") from error


def client_mods(paths: Iterable[str], arguments: Mapping[str, Any]) -> list[Any]:
    """The Flower mods at `paths`. A mod that is a class is made with the `arguments` that it takes."""
    mods, taken = [], set[str]()
    for path in paths:
        mod = load_object(path, "client.mods")
        if isinstance(mod, type):
            options = accepted_arguments(mod, arguments, through_kwargs=arguments)
            mod, taken = construct(mod, options, "client.mods"), taken | set(options)
        try:
            inspect.signature(mod).bind("message", "context", "call_next")
        except TypeError:
            raise InputError(
                f"client.mods: {path} is no Flower mod, which takes (message, context, call_next)"
            ) from None
        mods.append(mod)
    if mods and (unknown := arguments.keys() - taken):
        raise InputError(f"client.mod_args.{min(unknown)} is not an argument of any class in client.mods")
    return mods
