"""Federated learning on Flower, with training-time neuron alignment."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fedalign.util.version import VERSION as __version__  # noqa: F401

# Flower reads these when it is imported, so they are set before anything else.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Under `uv run`, joining a Ray cluster would upload the working directory.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
# CUDA reads this when it starts. With its default of 8, further lanes would wait for one another.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# Older releases of PyTorch call cuBLAS repeatable only with a fixed workspace.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

if TYPE_CHECKING:
    from fedalign.comparison import compare, load_comparison
    from fedalign.config import Config, load_config
    from fedalign.errors import InputError, RunError
    from fedalign.runs.experiment import load_federation
    from fedalign.simulation.launch import run
    from fedalign.simulation.result import Run, load_run

__all__ = [
    "Config",
    "InputError",
    "Run",
    "RunError",
    "compare",
    "load_comparison",
    "load_config",
    "load_federation",
    "load_run",
    "run",
]

_MODULES = {
    "Config": "config",
    "InputError": "errors",
    "Run": "simulation.result",
    "RunError": "errors",
    "compare": "comparison",
    "load_comparison": "comparison",
    "load_config": "config",
    "load_federation": "runs.experiment",
    "load_run": "simulation.result",
    "run": "simulation.launch",
}
_PACKAGES: tuple[str, ...] = ("clients", "comparison", "data", "diagnostics", "fusion", "methods", "models", "neurons")
_PACKAGES += ("codecs", "resets", "strategies", "training")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES, "__version__"])


def __getattr__(name: str) -> Any:
    """Import on first use: PyTorch takes seconds, and `fedalign --help` needs none of it."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"fedalign.{_MODULES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"fedalign.{name}")
    raise AttributeError(f"module 'fedalign' has no attribute {name!r}")
