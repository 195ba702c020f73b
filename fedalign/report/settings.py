"""Show runs' settings, and name runs by those in which they differ."""

from collections.abc import Sequence
from typing import Any

from fedalign.config import Config
from fedalign.config.identity import unused_prefixes
from fedalign.report.page import Page
from fedalign.report.text import counted, describe, flat_settings, show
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
    return {key: value for key, value in flat_settings(config).items() if not key.startswith(unused)}


def run_labels(runs: Sequence[RunRecord]) -> list[str]:
    """Label each run by the settings that differ, or by its folder if such labels would be long or not distinct."""
    labels = [describe(settings) for settings in differing([run.config for run in runs])]
    if all(labels) and len(set(labels)) == len(runs) and max(map(len, labels)) <= _LONGEST_LABEL:
        return labels
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(runs) else [str(run.path) for run in runs]


def experiment_line(configs: Sequence[Config]) -> str:
    """What all of the configs have in common, in a few words."""

    def parts(config: Config) -> list[str]:
        split = config.partition
        alpha = f" {split.alpha:g}" if split.name in ("dirichlet", "quantity") else ""
        stream = [] if config.stream.name == "none" else [f"{config.stream.name} tasks"]
        # Only the data or the partitioner knows how many clients there are.
        clients = [] if split.name == "natural" or ":" in split.name else [counted(split.clients, "client")]
        data, rounds = config.data.dataset or config.data.name, counted(config.rounds, "round")
        aggregator = [] if config.strategy.aggregator == "mean" else [config.strategy.aggregator]
        methods = [name for name in config.methods if name != config.strategy.name] + aggregator + config.reset.chosen
        names = [config.strategy.name, *methods, data, *stream, config.model.name, *clients, split.name + alpha, rounds]
        return list(map(show, names))

    described = [parts(config) for config in configs]
    return " · ".join(part for part in described[0] if all(part in other for other in described)) if configs else ""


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
