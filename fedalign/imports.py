"""Load a user's own code from a "package.module:name" path."""

import importlib
import sys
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
