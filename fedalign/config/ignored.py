"""Tell the user of settings that do nothing, where they would expect an effect."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fedalign.config.identity import all_settings, changed_settings
from fedalign.config.loading import ConfigSource, Overrides, load_config, read_overrides
from fedalign.config.schema import Config
from fedalign.config.usage import Use, unused
from fedalign.errors import InputError


class IgnoredSettingWarning(UserWarning):
    """A setting has no effect under the config's other choices."""


def warn_of_ignored(config: Config, source: ConfigSource, overrides: Overrides) -> None:
    """Warn of each setting that does nothing in `config`, which is `source` with `overrides`."""
    for text in ignored_settings([config], source, read_overrides(overrides)):
        warnings.warn(text, IgnoredSettingWarning, stacklevel=1)


def ignored_settings(configs: Sequence[Config], source: ConfigSource, overridden: Collection[str]) -> list[str]:
    """A sentence for each key that one of `configs` moves from its default and none of them uses.

    Swapping a method takes one key, so what a swap leaves behind is passed over: a setting that `source` or one
    of its arms uses, and a method's own settings, unless they are overridden with no word on the method.

    Args:
        configs: One run's config, or a comparison's.
        source: What they were made from.
        overridden: The keys that were changed to make them.
    """
    found: dict[str, str] = {}
    tables = [unused(config) for config in configs]
    for config, uses in zip(configs, tables, strict=True):
        for key in changed_settings(config):
            if key in found or (use := _reason(key, uses)) is None:
                continue
            is_swap = use.choice in overridden or f"{key.partition('.')[0]}.name" in overridden
            if not use.swappable or (key in overridden and not is_swap):
                value = all_settings(config).get(use.choice)
                reason = f"without {use.choice}" if value is None else f"with {use.choice} = {_shown(value)}"
                found[key] = f"{key} does nothing {reason}"
    ignored = [key for key in found if all(_reason(key, uses) for uses in tables)]
    for uses in _as_written(source) if ignored else []:
        ignored = [key for key in ignored if key in overridden or _reason(key, uses)]
    return [found[key] for key in ignored]


def _as_written(source: ConfigSource) -> Iterator[list[Use]]:
    """What `source`, and each of its arms, leaves unused. It may be valid only with its overrides."""
    with suppress(InputError):
        config = load_config(source)
        yield unused(config)
        yield from (unused(load_config(config, arm.set)) for arm in config.arm)


def _reason(key: str, uses: Sequence[Use]) -> Use | None:
    return next((use for use in uses if key.startswith(use.prefixes)), None)


def _shown(value: Any) -> str:
    return json.dumps(value[0] if isinstance(value, list) and len(value) == 1 else value, ensure_ascii=False)
