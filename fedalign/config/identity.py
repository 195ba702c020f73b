"""Which settings decide a run's results. `runs/identity.py` adds the content of its inputs."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from fedalign.config.data import DEFAULT_CONTEXT, TABLES
from fedalign.config.evaluation import asked_metrics, judging_score
from fedalign.config.keys import is_under, leaves
from fedalign.config.loading import PATH_KEYS
from fedalign.config.model import HUBS
from fedalign.config.schema import Config
from fedalign.config.training import PERSONALISED, PRESETS
from fedalign.config.usage import unused

FAULT_KEYS = ("strategy.timeout", "strategy.min_replies")
_ENGINE_KEYS = ("engine.name", "engine.workers", "engine.lanes", "engine.capture", "engine.state_mb")
OPERATING_PREFIXES = (*_ENGINE_KEYS, "output.", *FAULT_KEYS)
"""The settings that say how a run is carried out, and change no result."""
_MEASURING_PREFIXES = (
    *("barrier.", "diagnostics.", "stream.earlier_tasks"),
    *("eval.metrics", "eval.lower_is_better", "eval.clients", "eval.for_tuning"),
)
SIDE_FILES = ("clock.file", "protocol.graph_file")
"""The keys that name a small input file, which a run knows by a digest of its bytes."""


def effective_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that affect results and differ from their defaults.

    Defaults are left out so that a key added by a later release changes no run's identity.
    """
    return changed_settings(config, without=unused_prefixes(config))


def portable_settings(config: Config) -> dict[str, Any]:
    """`effective_settings` without the paths of the inputs, which are known by their content."""
    settings = effective_settings(config)
    portable = {key: value for key, value in settings.items() if key not in PATH_KEYS}
    return portable | {key: True for key in SIDE_FILES if key in settings} | {"model.init": "model.init" in settings}


def settings_changes(old: Config, new: Config) -> str:
    """The settings that keep `new` from carrying on a run of `old`, as text; empty if none do. It may add rounds."""
    before, after = portable_settings(old), portable_settings(new)
    free = {"rounds"} if new.rounds >= old.rounds else set()
    changed = [key for key in sorted((before.keys() | after.keys()) - free) if before.get(key) != after.get(key)]
    if not changed:
        return ""
    was, now = all_settings(old), all_settings(new)
    # A strategy that stands for a local method changes keys that the user did not write.
    shown = [key for key in changed if was.get(key) != now.get(key)] or ["strategy.name"]
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in shown)


def signature(config: Config) -> str:
    """A digest that is equal for configs whose runs end alike, given inputs with the same content."""
    return digest(portable_settings(config) | fault_settings(config))[:16]


def measuring_prefixes(config: Config) -> tuple[str, ...]:
    """The prefixes of the keys that change what a run of `config` logs, but neither its weights nor what judges it."""
    task = config.data.task
    # Patience counts scorings, and a metric of torchmetrics may depend on the positive class.
    every = () if config.eval.patience else ("eval.every",)
    positive = () if judging_score(config.eval, task) in asked_metrics(config.eval, task) else ("eval.positive",)
    # Under these protocols every round waits for all of its clients, however slow.
    clock = ("clock.",) if config.protocol.name in ("sync", "gossip") else ()
    return *_MEASURING_PREFIXES, *every, *positive, *clock


def training_signature(config: Config) -> str:
    """`signature`, without the settings that only say what is measured."""
    settings, measuring = portable_settings(config) | fault_settings(config), measuring_prefixes(config)
    return digest({key: value for key, value in settings.items() if not is_under(key, measuring)})[:16]


def measured_like(config: Config, other: Config) -> Config:
    """`config`, with the settings of `other` for what is measured. Both must have one `training_signature`."""
    tables = ("barrier", "diagnostics", "stream", "eval", "clock")
    return config.model_copy(update={name: getattr(other, name) for name in tables})


def fault_settings(config: Config) -> dict[str, Any]:
    """The settings that decide whether a run with a bad reply completes. A resume may change them."""
    strategy = config.strategy
    least = {"strategy.min_replies": strategy.min_replies} if strategy.min_replies not in (None, 1) else {}
    return least | ({"strategy.timeout": strategy.timeout} if strategy.has_timeout else {})


def changed_settings(config: Config, *, without: Iterable[str] = ()) -> dict[str, Any]:
    """The settings that differ from their defaults, except the keys with a prefix in `without`.

    A strategy that stands for FedAvg with a local method or with local layers is spelled out.
    """
    settings, defaults, skipped = all_settings(config), dict(_defaults()), tuple(without)
    if config.strategy.name in (*PRESETS, *PERSONALISED):
        settings |= {"strategy.name": "fedavg", "strategy.keep_local": config.strategy.kept_local}
    settings["local.name"] = list(config.methods) or ["none"]
    if not (config.model.name in HUBS and config.data.name in TABLES):
        # Only a pretrained model's texts to classify have another default.
        defaults["data.context"] = DEFAULT_CONTEXT
    return {
        key: value
        for key, value in sorted(settings.items())
        if value != defaults.get(key) and not is_under(key, skipped)
    }


def all_settings(config: Config) -> dict[str, Any]:
    """Every setting of `config` that has a value, by dotted key."""
    return dict(leaves(config.model_dump(mode="json", exclude_none=True, exclude={"arm"}), ""))


@cache
def _defaults() -> dict[str, Any]:
    return all_settings(Config())


def digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def unused_prefixes(config: Config) -> list[str]:
    """The prefixes of the keys that have no effect on the results of `config`."""
    # A published data set is the same wherever it lies.
    root = [] if config.data.name in ("folder", "npz", "huggingface") else ["data.root"]
    return [*OPERATING_PREFIXES, *root, *(prefix for use in unused(config) for prefix in use.prefixes)]
