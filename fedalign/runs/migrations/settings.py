"""Configs of format 1, as mappings from dotted keys. Nothing here imports PyTorch."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fedalign.errors import InputError
from fedalign.util.secrets import is_secret

Settings = dict[str, Any]

CORRECTIONS = {"prox": "fedprox", "scaffold": "scaffold", "feddyn": "feddyn"}
REGULARIZERS = ("l2", "l2-init", "wasserstein")
OPTION_ALIASES = {
    "fedprox": {"mu": "strategy.prox_mu"},
    "feddyn": {"alpha": "strategy.feddyn_alpha"},
    **{name: {key: f"client.regularizer_{key}" for key in ("strength", "layers", "gains")} for name in REGULARIZERS},
}
"""For each option of these methods, the key that it fell back on."""

REMOVED_KEYS = {
    "strategy.correction": 'add "fedprox", "scaffold" or "feddyn" to local.name',
    "strategy.prox_mu": "set local.fedprox.mu",
    "strategy.feddyn_alpha": "set local.feddyn.alpha",
    "client.regularizer": 'add "l2", "l2-init" or "wasserstein" to local.name',
    **{
        f"client.regularizer_{key}": f"set local.l2.{key}, local.l2_init.{key} or local.wasserstein.{key}"
        for key in ("strength", "layers", "gains")
    },
    "data.legacy": "leave it out",
}
"""What to do in place of each key that no longer exists."""

# A run saved every key, and a config that was typed does not have all of these.
_ALWAYS_SAVED = {"strategy.correction", "client.regularizer", "strategy.server_tau", "output.checkpoint_seconds"}


def migrated_config(tables: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """The `tables` of a config file in `folder`, in today's keys if a run of format 1 saved them."""
    if not _dotted(tables).keys() >= _ALWAYS_SAVED:
        return tables
    settings = old_defaults() | _dotted(tables)
    _list_methods(settings)
    if settings.get("strategy.min_replies") == 1 and _predates_plugin_digests(folder):
        # It was the default, and now would stop a run at a round whose every client drops out.
        del settings["strategy.min_replies"]
    if settings["barrier.calibration_split"] == "train":
        # It was the default, and made up barriers between models that had memorised their examples.
        del settings["barrier.calibration_split"]
    if settings["partition.name"].startswith("flwr_datasets.") and "Dirichlet" not in settings["partition.name"]:
        # It did nothing, and is now refused.
        del settings["partition.alpha"]
    return {key: value for key, value in settings.items() if key not in REMOVED_KEYS and not is_secret(key, value)}


def as_recorded(folder: Path) -> Settings:
    """Settings that say what the run in `folder` did, and that a new run of its config must not inherit."""
    saved = saved_settings(folder) or {}
    # Its noise followed from the seed.
    return {"privacy.public_data": True} if saved.keys() & {"privacy.epsilon", "privacy.noise_multiplier"} else {}


def recorded_kernels(summary: Mapping[str, Any]) -> str:
    """The kernels that trained the run with this `summary`. The releases that recorded none had only PyTorch's."""
    return summary.get("kernels", "pytorch")


def check_noise_was_secret(folder: Path) -> None:
    """Refuse to carry on, as a private run, the run in `folder` if its noise followed from its seed."""
    if as_recorded(folder):
        raise InputError(
            f"cannot carry {folder} on as a private run, since an earlier release drew its noise from its seed, and "
            f"anyone can subtract it. `fedalign run {folder} --out NEW` trains it again; on public data, "
            "`--set privacy.public_data=true` carries it on"
        )


def saved_settings(folder: Path) -> Settings | None:
    """What the run in `folder` saved, unchanged, or None if it is not of format 1."""
    with suppress(OSError, ValueError):
        settings = _dotted(tomllib.loads((folder / "config.toml").read_text(encoding="utf-8")))
        return settings if settings.keys() >= _ALWAYS_SAVED else None
    return None


def began_before_4f246c3(folder: Path) -> bool:
    """Whether the run in `folder` read its data and built its model as the first two releases did."""
    saved = saved_settings(folder)
    return saved is not None and bool(saved.get("data.legacy", True))


@cache
def old_defaults() -> Settings:
    return json.loads(Path(__file__).with_name("format-1-defaults.json").read_bytes())


def old_methods(settings: Settings) -> dict[str, Settings]:
    """The local methods of `settings` in the order that they ran, each with the options that had an alias."""
    strategy = settings["strategy.name"]
    correction = strategy if strategy in CORRECTIONS.values() else CORRECTIONS.get(settings["strategy.correction"])
    names = [*settings["local.name"], strategy if strategy == "fedacg" else None, correction]
    return {
        name: {
            option: settings.get(f"local.{name.replace('-', '_')}.{option}", settings[alias])
            for option, alias in OPTION_ALIASES.get(name, {}).items()
        }
        for name in [*names, settings["client.regularizer"]]
        if name not in (None, "none")
    }


def _list_methods(settings: Settings) -> None:
    """Move what the seven alias keys said into `local`."""
    methods = old_methods(settings)
    for name, options in methods.items():
        settings |= {f"local.{name.replace('-', '_')}.{option}": value for option, value in options.items()}
    names = list(methods)
    # A strategy that stands for a method adds it to the end of the list by itself.
    if names[-1:] == [settings["strategy.name"]] and names[-1] not in settings["local.name"]:
        names.pop()
    settings["local.name"] = names or ["none"]


def _predates_plugin_digests(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return "plugins" not in json.loads((folder / "summary.json").read_bytes())
    return False


def _dotted(tables: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in tables.items():
        flat |= _dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
