"""Which settings decide a run's results. Resuming and comparing both go by these."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from fedalign.config.keys import flatten
from fedalign.config.local import _ALIASES, _CORRECTIONS, _REGULARIZERS
from fedalign.config.schema import Config
from fedalign.config.training import PERSONALISED
from fedalign.config.usage import unused

FAULT_KEYS = ("strategy.timeout", "strategy.min_replies")
_ENGINE_KEYS = ("engine.name", "engine.workers", "engine.lanes", "engine.capture", "engine.state_mb")
OPERATING_PREFIXES = (*_ENGINE_KEYS, "output.", *FAULT_KEYS)
"""They say how a run is carried out, and change no result."""


def effective_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that affect results and differ from their defaults.

    Defaults are left out so that a key added by a later release changes no run's identity.
    """
    config = _canonical(config)
    return changed_settings(config, without=unused_prefixes(config))


def changed_settings(config: Config, *, without: Iterable[str] = ()) -> dict[str, Any]:
    """The settings that differ from their defaults, but for keys that begin as one in `without`.

    A strategy that stands for FedAvg with a correction or a local method is spelled out.
    """
    settings, defaults, skipped = all_settings(config), all_settings(Config()), tuple(without)
    if config.strategy.name in ("fedprox", "scaffold", "feddyn"):
        settings |= {"strategy.name": "fedavg", "strategy.correction": config.strategy.chosen_correction}
    if config.strategy.name in ("fedacg", *PERSONALISED):
        settings |= {"strategy.name": "fedavg", "strategy.keep_local": config.strategy.kept_local}
    settings["local.name"] = config.local_methods or ["none"]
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


def _canonical(config: Config) -> Config:
    """One config for all the spellings of its list of methods.

    A correction and a regulariser at the end of the list go under their aliases, by which stored runs are known.
    """
    methods, changes = config.methods, dict[str, Any]()
    if config.strategy.name in (*_CORRECTIONS, "fedacg"):
        changes["strategy.name"] = "fedavg"
    for key, names in (("client.regularizer", _REGULARIZERS), ("strategy.correction", _CORRECTIONS)):
        last = next(reversed(methods), "none")
        changes[key] = names.get(last, "none")
        options = methods.pop(last) if last in names else {}
        for option, value in options.items():
            changes |= {_ALIASES[last][option]: value, f"local.{last}.{option}": None}
    for name in methods.keys() & _ALIASES.keys():
        changes |= {f"local.{name}.{option}": value for option, value in methods[name].items()}
    for key, value in (changes | {"local.name": list(methods) or ["none"]}).items():
        config = _with(config, key.replace("-", "_"), value)
    return config


def _with(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with(getattr(section, name), rest, value) if rest else value})
