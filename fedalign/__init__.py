"""Federated learning on Flower, with training-time neuron alignment."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from fedalign.compat import MovedModules

sys.meta_path.append(MovedModules())

# Flower reads these when it is imported, so they are set before anything else.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# CUDA reads this when it starts. With its default of 8, further lanes would wait for one another.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# Older releases of PyTorch call cuBLAS repeatable only with a fixed workspace.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

if TYPE_CHECKING:
    from fedalign.config import load_config
    from fedalign.engines.launch import run
    from fedalign.runs.record import load_run

__version__ = "0.1.0"
__all__ = ["load_config", "load_run", "run"]

_FUNCTIONS = {"load_config": "config", "load_run": "runs.record", "run": "engines.launch"}
_PACKAGES: tuple[str, ...] = ("clients", "comparison", "data", "diagnostics", "fusion", "methods", "models", "neurons")
_PACKAGES += ("resets", "strategies", "training")


def __getattr__(name: str) -> Any:
    """Import on first use: PyTorch takes seconds, and `fedalign --help` needs none of it."""
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"fedalign.{_FUNCTIONS[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"fedalign.{name}")
    raise AttributeError(f"module 'fedalign' has no attribute {name!r}")
