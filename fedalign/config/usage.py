"""The one table of settings that only some choices use. A run's identity, reports and warnings all go by it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from fedalign.config.data import TABLES, TEXTS
from fedalign.config.local import _ALIASES, LOCAL_METHODS
from fedalign.config.plasticity import RANKINGS, RESETS, SnrSettings, UnitResetSettings
from fedalign.config.schema import Config
from fedalign.config.training import BUILT_IN_MODELS, HUBS, MODELS, SEQUENCE_MODELS, STRATEGIES


@dataclass(frozen=True)
class Use:
    """Whether a config uses some keys.

    Attributes:
        prefixes: How those keys begin.
        choice: The key whose value decides it.
        is_used: The answer for that config.
        is_spare: They plainly belong to one method, so a config may keep them for when that method is chosen.
    """

    prefixes: tuple[str, ...]
    choice: str
    is_used: bool
    is_spare: bool = False


def unused(config: Config) -> list[Use]:
    """The entries that `config` does not use. Where two cover a key, the first gives the reason."""
    tables = (_data, _model, _strategy, _aliases, _client, _resets, _measurements)
    return [use for table in tables for use in table(config) if not use.is_used]


def _use(table: str, names: str, choice: str, is_used: bool) -> Use:
    return Use(tuple(f"{table}.{name}" for name in names.split()), f"{table}.{choice}", is_used)


def _spare(table: str, names: str, choice: str, is_used: bool) -> Use:
    return replace(_use(table, names, choice, is_used), is_spare=True)


def _data(config: Config) -> Iterator[Use]:
    split = config.partition.name
    source = config.data.name
    yield _use("data", "dataset subset", "name", source == "huggingface")
    yield _use("data", "layout", "name", source == "folder")
    yield _use("data", "test_share", "name", source in ("folder", "huggingface", *TEXTS, *TABLES))
    yield _use("data", "context tokenizer alphabet", "name", source in (*TEXTS, *TABLES))
    yield _use("data", "context tokenizer alphabet", "text_column", source != "table" or config.data.is_text)
    yield _use("data", "text_column", "name", source in TABLES)
    yield _use("data", "ignore_columns encoding decimal quoted", "name", source == "table")
    yield _use("data", "client_column", "name", source in ("folder", "huggingface", *TEXTS, *TABLES))
    # A run that is resumed with it is still the same run.
    yield _spare("data", "legacy", "legacy", False)
    yield _use("data", "tokens", "name", ":" in source)
    yield _use("data", "vocabulary pad_token", "tokens", config.data.tokens and ":" in source)
    yield _use("data", "normalize", "name", not config.data.is_text or config.data.is_regression)
    yield _use("data", "image_column", "name", source in ("folder", "huggingface"))
    yield _use("data", "label_column", "name", source in ("folder", "huggingface", "table"))
    yield _use("data", "pad_mode", "augment", "crop" in config.data.augment)
    yield _use("data", "mean std", "normalize", config.data.normalize)
    yield _spare("partition", "alpha", "name", split in ("dirichlet", "quantity") or ":" in split)
    yield _spare("partition", "balanced", "name", split == "dirichlet")
    yield _spare("partition", "shards_per_client", "name", split == "shards")
    yield _spare("partition", "labels_per_client", "name", split == "labels")
    yield _use("partition", "file", "name", split == "file")
    yield _use("partition", "clients", "name", split != "natural")
    yield _use("partition", "column", "name", split == "natural" or ":" in split or source == "table")
    yield _use("partition", "max_clients", "name", split == "natural")
    yield _use("partition", "args", "name", ":" in split)
    yield _spare("stream", "rounds_per_task earlier_tasks", "name", config.stream.name != "none")
    yield _spare("stream", "task_size", "name", config.stream.name == "permuted")
    yield Use(("stream.task_size",), "data.name", source in TEXTS)


def _model(config: Config) -> Iterator[Use]:
    name = config.model.name
    yield _use("model", "width dropout", "name", name in BUILT_IN_MODELS)
    yield _use("model", "norm", "name", name in MODELS)
    yield _use("model", "activation", "name", name in BUILT_IN_MODELS and name != "lstm")
    yield _use("model", "depth", "name", name in ("mlp", "resnet20", "resnet18", *SEQUENCE_MODELS))
    yield _use("model", "heads mlp_ratio", "name", name in ("vit", "gpt"))
    yield _use("model", "patch", "name", name == "vit")
    yield _use("model", "pretrained", "name", name in HUBS)
    yield _spare("model", "lora_alpha lora_layers", "lora_rank", config.model.lora_rank is not None)
    yield _use("model", "args", "name", name not in BUILT_IN_MODELS)


def _strategy(config: Config) -> Iterator[Use]:
    name, keys = config.strategy.name, config.strategy._aggregator_keys
    # Whether a class of the user's takes a mask cannot be told without importing it.
    is_own = name not in STRATEGIES
    yield _use("strategy", "args", "name", is_own)
    yield _spare("strategy", "fraction dropout keep_local", "name", name != "centralised")
    yield _spare("strategy", "mask_", "name", name in ("fedpfn", "fedpnu") or is_own)
    yield _spare("strategy", "prune", "name", name == "fedpfn" or is_own)
    for key in ("server_lr", "server_momentum", "server_beta2", "server_tau"):
        yield _use("strategy", key, "aggregator", key in (keys or {}).values())
    yield _spare("strategy", "trim", "aggregator", "trim" in (keys or {}).values())
    yield _use("strategy", "aggregator_args", "aggregator", keys is None)


def _aliases(config: Config) -> Iterator[Use]:
    """An alias of an option is used by a method in the list whose own table leaves that option unset."""
    methods, strategy = config.methods, config.strategy
    corrects = "strategy.correction" if strategy.chosen_correction == strategy.correction else "strategy.name"
    for alias in dict.fromkeys(alias for options in _ALIASES.values() for alias in options.values()):
        takers = [
            f"local.{name.replace('-', '_')}.{option}"
            for name in methods
            for option, key in _ALIASES.get(name, {}).items()
            if key == alias
        ]
        choice = takers[0] if takers else corrects if alias.startswith("strategy") else "client.regularizer"
        yield Use((alias,), choice, any(attrgetter(key)(config) is None for key in takers), is_spare=not takers)


def _client(config: Config) -> Iterator[Use]:
    client = config.client
    yield _spare("client", "epochs", "steps", client.steps is None)
    yield _use("client", "momentum", "optimizer", client.optimizer not in ("adam", "adamw"))
    yield _use("client", "optimizer_args", "optimizer", ":" in client.optimizer)
    yield _use("client", "lr_decay", "schedule", client.schedule == "exponential")
    yield _use("client", "schedule_args", "schedule", ":" in client.schedule)
    yield _use("client", "mod_args", "mods", bool(client.mods))
    yield _use("local", "args", "name", any(":" in name for name in config.local.name))
    for name in LOCAL_METHODS[1:]:
        yield _spare("local", f"{name.replace('-', '_')}.", "name", name in config.methods)


def _resets(config: Config) -> Iterator[Use]:
    reset = config.reset
    tables = {name: getattr(reset, name.replace("-", "_")) for name in RESETS[1:]}
    yield _spare("reset", "every", "name", any(name not in tables or not tables[name].every for name in reset.chosen))
    yield _use("reset", "args", "name", any(":" in name for name in reset.name))
    for name, settings in tables.items():
        yield _spare("reset", f"{name.replace('-', '_')}.", "name", name in reset.name)
        if name in reset.name and isinstance(settings, UnitResetSettings):
            yield from _unit_reset(f"reset.{name}", settings)


def _unit_reset(table: str, settings: UnitResetSettings) -> Iterator[Use]:
    yield _use(table, "score", "select", settings.select not in ("random", "silent"))
    yield _use(table, "fraction", "select", settings.select in RANKINGS)
    yield _use(table, "tau", "select", settings.select == "dormant")
    yield _use(table, "decay", "select", settings.select != "random")
    yield _use(table, "eta window min_rounds grace_examples percentile", "select", settings.select == "silent")
    yield _use(table, "weight permutations", "action", settings.action == "interpolate")
    yield _use(table, "noise", "action", settings.action == "noise")
    if isinstance(settings, SnrSettings):
        yield _use(table, "eta", "percentile", settings.percentile is None)


def _measurements(config: Config) -> Iterator[Use]:
    paths = "points pairs to_global examples split align calibration_examples"
    yield _spare("barrier", paths, "every", config.barrier.every > 0)
    yield _spare("diagnostics", "examples dormant_tau ranks", "every", config.diagnostics.every > 0)
    yield _spare("engine", "deterministic", "device", config.engine.device != "cpu")
