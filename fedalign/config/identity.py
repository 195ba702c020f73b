"""Which settings decide a run's results. Resuming and comparing both go by these."""

import hashlib
import json
from typing import Any

from fedalign.config.base import squash
from fedalign.config.keys import flatten, subsection
from fedalign.config.plasticity import ResetSettings
from fedalign.config.schema import Config
from fedalign.config.training import MODELS, STRATEGIES

FAULT_KEYS = ("strategy.timeout", "strategy.min_replies")


def effective_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that affect results and differ from their defaults.

    Defaults are left out so that a key added by a later release changes no run's identity.
    """
    settings, defaults = all_settings(config), all_settings(Config())
    if config.strategy.name in ("fedprox", "scaffold", "feddyn"):
        settings |= {"strategy.name": "fedavg", "strategy.correction": config.strategy.chosen_correction}
    unused = tuple(unused_prefixes(config))
    return {
        key: value
        for key, value in sorted(settings.items())
        if value != defaults.get(key) and not key.startswith(unused)
    }


def all_settings(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json", exclude_none=True, exclude={"arm"}))


def digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def unused_prefixes(config: Config) -> list[str]:
    strategy, partition = config.strategy, config.partition.name
    used = {
        "data.root": config.data.name in ("folder", "npz"),
        "data.pad_mode": "crop" in config.data.augment,
        "partition.alpha": partition in ("dirichlet", "quantity"),
        "partition.balanced": partition == "dirichlet",
        "partition.shards_per_client": partition == "shards",
        "partition.labels_per_client": partition == "labels",
        "partition.file": partition == "file",
        "model.args": config.model.name not in MODELS,
        "strategy.args": strategy.name not in STRATEGIES,
        "strategy.mask_": strategy.name in ("fedpfn", "fedpnu") or strategy.name not in STRATEGIES,
        "strategy.prune": strategy.name == "fedpfn" or strategy.name not in STRATEGIES,
        "strategy.prox_mu": strategy.chosen_correction == "prox",
        "strategy.feddyn_alpha": strategy.chosen_correction == "feddyn",
        "strategy.server_": strategy.aggregator in ("fedavgm", "fedadam", "fedyogi"),
        "strategy.trim": strategy.aggregator == "trimmed-mean",
        "client.epochs": config.client.steps is None,
        "client.momentum": config.client.optimizer not in ("adam", "adamw"),
        "client.optimizer_args": ":" in config.client.optimizer,
        "client.lr_decay": config.client.schedule == "exponential",
        "client.schedule_args": ":" in config.client.schedule,
        "local.args": bool(config.local.chosen),
        "client.regularizer_": config.client.regularizer != "none",
        "stream.": config.stream.name != "none",
    }
    chosen = {squash(name) for name in config.reset.name}
    tables = [name for name in ResetSettings.model_fields if subsection(ResetSettings, name)]
    used |= {"reset.every": bool(config.reset.chosen), "reset.args": any(":" in name for name in chosen)}
    used |= {f"reset.{name}.": squash(name) in chosen for name in tables}
    always = ["engine.name", "engine.workers", "engine.lanes", "output.", *FAULT_KEYS]
    return always + [prefix for prefix, is_used in used.items() if not is_used]
