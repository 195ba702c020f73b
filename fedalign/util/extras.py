"""Libraries that only some features need."""

import importlib.util

from fedalign.errors import InputError


def require(module: str, feature: str, package: str | None = None) -> None:
    """Refuse `feature` unless `module` is installed. `package` is its name for pip, if that differs."""
    if not importlib.util.find_spec(module):
        raise InputError(f"{feature} needs {package or module}: pip install {package or module}")
