"""Which settings decide a run's results. Resuming and comparing both go by these."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from fedalign.config.keys import flatten
from fedalign.config.schema import Config
from fedalign.config.training import PERSONALISED, PRESETS
from fedalign.config.usage import unused

FAULT_KEYS = ("strategy.timeout", "strategy.min_replies")
_ENGINE_KEYS = ("engine.name", "engine.workers", "engine.lanes", "engine.capture", "engine.state_mb")
OPERATING_PREFIXES = (*_ENGINE_KEYS, "output.", *FAULT_KEYS)
"""They say how a run is carried out, and change no result."""


def effective_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that affect results and differ from their defaults.

    Defaults are left out so that a key added by a later release changes no run's identity.
    """
    return changed_settings(config, without=unused_prefixes(config))


def changed_settings(config: Config, *, without: Iterable[str] = ()) -> dict[str, Any]:
    """The settings that differ from their defaults, but for keys that begin as one in `without`.

    A strategy that stands for FedAvg with a local method or with local layers is spelled out.
    """
    settings, defaults, skipped = all_settings(config), all_settings(Config()), tuple(without)
    if config.strategy.name in (*PRESETS, *PERSONALISED):
        settings |= {"strategy.name": "fedavg", "strategy.keep_local": config.strategy.kept_local}
    settings["local.name"] = list(config.methods) or ["none"]
    return {
        key: value
        for key, value in sorted(settings.items())
        if value != defaults.get(key) and not key.startswith(skipped)
    }


def all_settings(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json", exclude_none=True, exclude={"arm"}))


def digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def unused_prefixes(config: Config) -> list[str]:
    """How the keys begin that have no effect on the results of `config`."""
    # A published data set is the same wherever it lies.
    root = [] if config.data.name in ("folder", "npz", "huggingface") else ["data.root"]
    return [*OPERATING_PREFIXES, *root, *(prefix for use in unused(config) for prefix in use.prefixes)]
