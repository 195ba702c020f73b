"""Comparisons of format 1, whose signatures are digests of the cells' settings in the old keys."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedalign.config import Config, load_config
from fedalign.config.identity import digest, signature
from fedalign.config.loading import settings_of
from fedalign.errors import InputError
from fedalign.runs.migrations.settings import (
    CORRECTIONS,
    OPTION_ALIASES,
    REGULARIZERS,
    REMOVED_KEYS,
    Settings,
    as_recorded,
    old_defaults,
    old_methods,
    saved_settings,
)
from fedalign.util.secrets import is_secret, redacted

_NEVER_SIGNED = (
    *("engine.name", "engine.workers", "engine.lanes", "engine.capture", "engine.state_mb", "output."),
    *("strategy.timeout", "strategy.min_replies", "data.root", "seed"),
)
_RESETS = ("redo", "cbp", "snr", "shrink-perturb", "head", "interpolate")
_METHOD_TABLES = ("logit-adjust", "centre", "ntd", "sam", "fedacg", "fedrot", "moon", *OPTION_ALIASES)


def migrated_signatures(signatures: Mapping[str, str], cells: Path, sign: Callable[[Config], str]) -> dict[str, str]:
    """Today's signature, from `sign`, for each run in `cells` that still has the settings that were planned for it."""
    migrated = dict(signatures)
    for name, planned in signatures.items():
        if (saved := saved_settings(cells / name)) and _old_signature(old_defaults() | saved) == planned:
            migrated[name] = sign(load_config(cells / name, as_recorded(cells / name)))
    return migrated


def recovered_request(plan: dict[str, Any], cells: Path) -> dict[str, Any]:
    """A `plan` that holds no config, with the config and the grids that its reported runs in `cells` show."""
    settings = [_row_settings(row, plan["signatures"], cells) for row in plan["rows"]]
    common = {key: value for key, value in settings[0].items() if all(one.get(key) == value for one in settings)}
    rows = []
    for row, own in zip(plan["rows"], settings, strict=True):
        values = [candidate["values"] for candidate in row["candidates"]]
        grid = {key: [one[key] for one in values] for key in values[0]}
        grid = {key: [one for at, one in enumerate(listed) if one not in listed[:at]] for key, listed in grid.items()}
        rows.append(row | {"grid": grid, "settings": {key: own[key] for key in own if key not in common}})
    return plan | {"config": common, "rows": rows}


def _row_settings(row: dict[str, Any], signatures: Mapping[str, str], cells: Path) -> Settings:
    def refusal(reason: str) -> InputError:
        return InputError(
            f"{cells.parent} cannot be carried on by its folder, since an earlier release wrote it and {reason}. "
            f"Run the command that made it, with --out {cells.parent}"
        )

    for key in row["candidates"][0]["values"].keys() & REMOVED_KEYS:
        raise refusal(f"it tunes {key}, which no longer exists ({REMOVED_KEYS[key]})")
    for name in (name for candidate in row["candidates"] for name in candidate["reported"]):
        if (cells / name / "config.toml").is_file():
            recorded = signature(load_config(cells / name, as_recorded(cells / name)))
            if signatures.get(name, recorded) == recorded:
                # Each cell was given its share of the cores.
                return settings_of(load_config(cells / name, {"engine.workers": "auto", "seed": 0}))
    raise refusal(f"no reported run of {row['arm']} shows that arm's settings")


def without_secrets(stored: Any, key: str = "") -> Any:
    """The content of a stored plan, with any secret hidden among the settings and errors that it quotes."""
    if isinstance(stored, dict):
        return {name: without_secrets(value, name) for name, value in stored.items()}
    if isinstance(stored, list):
        return [without_secrets(item, key) for item in stored]
    if isinstance(stored, str) and (hidden := redacted(stored)) != stored:
        return hidden
    return "***" if is_secret(key, stored) else stored


def _old_signature(saved: Settings) -> str:
    settings = _in_one_spelling(saved)
    unsigned = (*_NEVER_SIGNED, *_unused_prefixes(settings))
    changed = {key: value for key, value in settings.items() if value != old_defaults().get(key)}
    signed = {key: value for key, value in changed.items() if not key.startswith(unsigned)}
    signed |= {"strategy.timeout": saved["strategy.timeout"]} if "strategy.timeout" in changed else {}
    signed |= {"strategy.min_replies": least} if (least := saved.get("strategy.min_replies", 1)) != 1 else {}
    return f"{digest(signed)[:12]}-seed{saved['seed']}"


def _in_one_spelling(saved: Settings) -> Settings:
    """A regulariser and a correction at the end of the list of methods were signed under their aliases."""
    settings, methods, strategy = dict(saved), old_methods(saved), saved["strategy.name"]
    if strategy in ("fedbn", "fedper", "local"):
        settings["strategy.keep_local"] = list(dict.fromkeys([*saved["strategy.keep_local"], strategy]))
    if strategy in (*CORRECTIONS.values(), "fedacg", "fedbn", "fedper", "local"):
        settings["strategy.name"] = "fedavg"
    corrections = {method: alias for alias, method in CORRECTIONS.items()}
    for key, aliases in (
        ("client.regularizer", {one: one for one in REGULARIZERS}),
        ("strategy.correction", corrections),
    ):
        last = next(reversed(methods), "none")
        settings[key] = aliases.get(last, "none")
        for option, value in (methods.pop(last) if last in aliases else {}).items():
            settings[OPTION_ALIASES[last][option]] = value
            settings.pop(f"local.{last.replace('-', '_')}.{option}", None)
    for name, options in methods.items():
        settings |= {f"local.{name.replace('-', '_')}.{option}": value for option, value in options.items()}
    return settings | {"local.name": list(methods) or ["none"]}


def _unused_prefixes(settings: Settings) -> list[str]:
    strategy, partition, optimizer = settings["strategy.name"], settings["partition.name"], settings["client.optimizer"]
    resets, methods, aggregator = settings["reset.name"], settings["local.name"], settings["strategy.aggregator"]
    used = {
        "data.pad_mode": "crop" in settings["data.augment"],
        "partition.alpha": partition in ("dirichlet", "quantity"),
        "partition.balanced": partition == "dirichlet",
        "partition.shards_per_client": partition == "shards",
        "partition.labels_per_client": partition == "labels",
        "partition.file": partition == "file",
        "model.args": ":" in settings["model.name"] or settings["model.name"] in ("timm", "huggingface"),
        "strategy.args": ":" in strategy,
        "strategy.mask_": strategy in ("fedpfn", "fedpnu") or ":" in strategy,
        "strategy.prune": strategy == "fedpfn" or ":" in strategy,
        "strategy.prox_mu": settings["strategy.correction"] == "prox",
        "strategy.feddyn_alpha": settings["strategy.correction"] == "feddyn",
        "strategy.server_": aggregator in ("fedavgm", "fedadam", "fedyogi"),
        "strategy.trim": aggregator == "trimmed-mean",
        "client.epochs": "client.steps" not in settings,
        "client.momentum": optimizer not in ("adam", "adamw"),
        "client.optimizer_args": ":" in optimizer,
        "client.lr_decay": settings["client.schedule"] == "exponential",
        "client.schedule_args": ":" in settings["client.schedule"],
        "client.regularizer_": settings["client.regularizer"] != "none",
        "local.args": any(":" in name for name in methods),
        "stream.": settings["stream.name"] != "none",
        "reset.every": any(name != "none" for name in resets),
        "reset.args": any(":" in name for name in resets),
        **{f"reset.{name.replace('-', '_')}.": name in resets for name in _RESETS},
        **{f"local.{name.replace('-', '_')}.": name in methods for name in _METHOD_TABLES},
    }
    return [prefix for prefix, is_used in used.items() if not is_used]
