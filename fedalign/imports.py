"""Load a user's own code from a "package.module:name" path."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from fedalign.errors import InputError


def load_object(path: str, key: str) -> Any:
    """Import `path`, also looking in the working directory. `key` is the setting to name in an error."""
    module_name, _, attribute = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"{key}: cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InputError(f"{key}: module {module_name!r} has no {attribute!r}") from None


def accepted_arguments(factory: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those of the `offered` keyword arguments that are set, and that `factory` takes."""
    parameters = inspect.signature(factory).parameters
    names = set(parameters)
    # torchvision's factories take num_classes through **kwargs, and would refuse input_shape.
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names.add("num_classes")
    return {name: value for name, value in offered.items() if name in names and value is not None}


def construct(factory: Callable[..., Any], options: Mapping[str, Any], key: str) -> Any:
    """`factory(**options)`. Options that it refuses are bad input in the setting `key`."""
    try:
        return factory(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: cannot make {getattr(factory, '__name__', factory)}: {error}") from error
