"""Keep released module paths importable. Nothing in fedalign imports through them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_EMPTIED_PACKAGES = ("merging", "strategies.server")
_MOVED = {
    **{f"merging.{name}": f"commands.{name}" for name in ("barrier", "fuse", "measuring", "outputs", "results")},
    **{f"merging.{name}": f"commands.{name}" for name in ("star", "terminal")},
    **{f"strategies.server.{name}": f"server.{name}" for name in ("accuracy", "barriers", "checks", "exchange")},
    **{f"strategies.server.{name}": f"server.{name}" for name in ("progress", "rounds")},
    **{f"clients.{name}": f"training.{name}" for name in ("dense", "freezing", "optimizers")},
    **dict.fromkeys(("runs.tensorboard", "runs.wandb"), "runs._loggers"),
    "report.window": "report.series",
    "comparison.outdated": "comparison.reuse",
    "comparison.sweep": "comparison.plan",
    "comparison.outcomes": "comparison.folder",
    "server.by_client": "server.accuracy",
    "strategies.memory": "strategies.client_store",
    "server.sent": "strategies._sent",
    "report.fusion": "commands.page",
    "report.fusion_charts": "commands.charts",
    "runs.folder": "server.folder",
    "clients.terms": "compat.terms",
    "clients.training": "compat.trainer",
    "comparison.pool": "compat.pool",
    "merging.workbench": "compat.workbench",
    "strategies.corrections": "compat.corrections",
}


class MovedModules(MetaPathFinder, Loader):
    """An old path gives the very module that holds its names now."""

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package == "fedalign" and (name in _MOVED or name in _EMPTIED_PACKAGES):
            return ModuleSpec(fullname, self, is_package=name in _EMPTIED_PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if moved := _MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"fedalign.{moved}")
