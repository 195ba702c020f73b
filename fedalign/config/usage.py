"""Which settings a config leaves unused. A run's identity, its report and the refusal of idle settings use this.

Most settings say when they are used on their own field, with an annotation from `base.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fedalign.config.base import Section, UsedIf
from fedalign.config.data import TEXTS
from fedalign.config.local import LOCAL_METHODS
from fedalign.config.plasticity import RESETS
from fedalign.config.schema import Config


@dataclass(frozen=True)
class Use:
    """Whether a config uses some keys.

    Attributes:
        prefixes: The prefixes of those keys.
        choice: The key whose value decides it.
        is_used: The answer for that config.
        swappable: As in `UsedIf`.
    """

    prefixes: tuple[str, ...]
    choice: str
    is_used: bool
    swappable: bool = False


def unused(config: Config) -> list[Use]:
    """The groups of keys that `config` does not use. Where two cover a key, the first gives the reason."""
    uses = (*_method_tables(config), *_declared(config, ""), *_across_tables(config))
    return [use for use in uses if not use.is_used]


def _method_tables(config: Config) -> Iterator[Use]:
    """The table of a local method or a reset is used only if that method or reset is chosen."""
    for table, names, chosen in (("local", LOCAL_METHODS, config.methods), ("reset", RESETS, config.reset.name)):
        for name in names[1:]:
            yield Use((f"{table}.{name.replace('-', '_')}.",), f"{table}.name", name in chosen, swappable=True)


def _declared(table: Section, prefix: str) -> Iterator[Use]:
    for name, field in type(table).model_fields.items():
        for rule in field.metadata:
            if isinstance(rule, UsedIf):
                yield Use((prefix + name,), prefix + rule.choice, bool(rule.test(table)), rule.swappable)
        if isinstance(inner := getattr(table, name), Section):
            yield from _declared(inner, f"{prefix}{name}.")


def _across_tables(config: Config) -> Iterator[Use]:
    split, source, reset = config.partition.name, config.data.name, config.reset
    yield Use(("partition.column",), "partition.name", split == "natural" or ":" in split or source == "table")
    yield Use(("stream.task_size",), "data.name", source in TEXTS)
    is_federated = config.strategy.name != "centralised"
    yield Use(("upload.", "stragglers.", "attack."), "strategy.name", is_federated, swappable=True)
    falls_back = (name not in RESETS or not getattr(reset, name.replace("-", "_")).every for name in reset.chosen)
    yield Use(("reset.every",), "reset.name", any(falls_back), swappable=True)
