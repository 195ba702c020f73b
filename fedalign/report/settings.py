"""Show runs' settings, and name runs by those in which they differ."""

from collections.abc import Sequence
from typing import Any

from fedalign.config import Config
from fedalign.config.identity import unused_prefixes
from fedalign.config.keys import is_under
from fedalign.report.page import Page
from fedalign.report.text import counted, describe, flat_settings, show
from fedalign.report.words import in_words, proper, setting_words
from fedalign.runs.record import RunRecord

_LONGEST_LABEL = 80


def differing(configs: Sequence[Config]) -> list[dict[str, Any]]:
    """For each config, the settings that it uses and that another config uses with another value."""
    used = [_used(config) for config in configs]
    keys = dict.fromkeys(key for settings in used for key in settings)
    varied = [key for key in keys if len({show(settings[key]) for settings in used if key in settings}) > 1]
    return [{key: settings[key] for key in varied if key in settings} for settings in used]


def _used(config: Config) -> dict[str, Any]:
    unused = tuple(unused_prefixes(config))
    return {key: value for key, value in flat_settings(config).items() if not is_under(key, unused)}


def own_app(run: RunRecord) -> dict[str, Any]:
    """What is known of the user's Flower app that made `run`, if one did. The run's config then says nothing of it."""
    return run.summary.get("own_app") or {}


def strategy_name(run: RunRecord) -> str:
    name, protocol = show(own_app(run).get("strategy") or run.config.strategy.name), run.config.protocol.name
    return name if protocol == "sync" else f"{name} under {protocol}"


def run_labels(runs: Sequence[RunRecord]) -> list[str]:
    """Label each run by the settings that differ, or by its folder if such labels would be long or not distinct."""
    labels = [in_words(describe(settings)) for settings in differing([run.config for run in runs])]
    if (
        not any(map(own_app, runs))
        and all(labels)
        and len(set(labels)) == len(runs)
        and max(map(len, labels)) <= _LONGEST_LABEL
    ):
        return labels
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(runs) else [str(run.path) for run in runs]


def experiment_line(configs: Sequence[Config]) -> str:
    """What all of the configs have in common, in a few words."""

    def parts(config: Config) -> list[str]:
        split = config.partition
        alpha = f", α = {split.alpha:g}" if split.name in ("dirichlet", "quantity") else ""
        stream = [] if config.stream.name == "none" else [f"{config.stream.name} tasks"]
        # Only the data or the partitioner knows how many clients there are.
        clients = [] if split.name == "natural" or ":" in split.name else [counted(split.clients, "client")]
        data, rounds = config.data.dataset or config.data.name, counted(config.rounds, "round")
        aggregator = [] if config.strategy.aggregator == "mean" else [config.strategy.aggregator]
        methods = [name for name in config.methods if name != config.strategy.name] + aggregator + config.reset.chosen
        protocol = [] if config.protocol.name == "sync" else [config.protocol.name]
        # FedAvg names the synchronous protocol too.
        strategy = [] if protocol and config.strategy.name == "fedavg" else [config.strategy.name]
        names = [*strategy, *protocol, *methods, data, *stream, config.model.name, *clients]
        return [*(proper(show(name)) for name in names), f"{proper(show(split.name))} partition{alpha}", rounds]

    described = [parts(config) for config in configs]
    return " · ".join(part for part in described[0] if all(part in other for other in described)) if configs else ""


def runs_line(runs: Sequence[RunRecord]) -> str:
    """The `experiment_line` of `runs`, some of which may come from a user's own app."""
    if not any(map(own_app, runs)):
        return experiment_line([run.config for run in runs])
    first, *others = map(own_app, runs)
    shared = {key: show(value) for key, value in first.items() if all(other.get(key) == value for other in others)}
    return " · ".join(
        text if key in ("strategy", "model") else setting_words(key, text) for key, text in shared.items()
    )


def add_run_settings(page: Page, labels: Sequence[str], runs: Sequence[RunRecord]) -> None:
    configured = {label: run.config for label, run in zip(labels, runs, strict=True) if not own_app(run)}
    if configured:
        add_settings(page, list(configured), list(configured.values()))
    else:
        page.section("Settings")
    rows = [[label, describe(own_app(run))] for label, run in zip(labels, runs, strict=True) if own_app(run)]
    if rows:
        page.table(["Run", "Settings"], rows, "The app's own code has the rest.", title="Flower app", text_columns=2)


def add_settings(page: Page, labels: Sequence[str], configs: Sequence[Config]) -> None:
    page.section("Settings")
    differences = differing(configs)
    keys = list(dict.fromkeys(key for settings in differences for key in settings))
    if keys:
        rows = [
            [label, *(show(settings[key]) if key in settings else None for key in keys)]
            for label, settings in zip(labels, differences, strict=True)
        ]
        caption = "A dash marks a setting that the chosen method does not use."
        page.table(["", *keys], rows, caption, title="Settings that differ", text_columns=len(keys) + 1)
    common: dict[str, Any] = {}
    for config in configs:
        common |= {key: value for key, value in _used(config).items() if key not in keys}
    sections: dict[str, list[str]] = {}
    for key, value in common.items():
        section, dot, name = key.partition(".")
        if value not in (None, []):
            sections.setdefault(section if dot else "run", []).append(f"{name or key}\xa0=\xa0{show(value)}")
    rows = [[section, ",  ".join(settings)] for section, settings in sections.items()]
    caption = (
        "Settings of methods that were not chosen are left out. A run's config.toml holds them all, and repeats it."
    )
    title = "Shared settings" if len(configs) > 1 else ""
    page.table(["Table", "Settings"], rows, caption, title=title, text_columns=2)
