"""Refuse the settings that would do nothing, unless a swap of a method or a model left them behind."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fedalign.config.identity import all_settings, changed_settings
from fedalign.config.keys import is_under
from fedalign.config.loading import ConfigSource, Overrides, find_config, load_config, read_overrides, written_settings
from fedalign.config.schema import Config
from fedalign.config.usage import Use, unused
from fedalign.errors import InputError


class IgnoredSettingWarning(UserWarning):
    """A setting has no effect under the config's other choices."""


def check_ignored(config: Config, source: ConfigSource, overrides: Overrides) -> None:
    """Apply `ignored_settings` to one run, whose `config` is `source` with `overrides`, and warn of what it returns."""
    for text in ignored_settings([config], source, read_overrides(overrides)):
        warnings.warn(text, IgnoredSettingWarning, stacklevel=1)


def ignored_settings(configs: Sequence[Config], source: ConfigSource, overridden: Collection[str]) -> list[str]:
    """Raise InputError for a setting that was given and that none of `configs` uses.

    Swapping a method takes one key, so two kinds of unused setting pass: a setting that `source` or one of its arms
    uses, and a method's own setting where the method was chosen by name.

    Args:
        configs: One run's config, or all those of a comparison.
        source: What they were made from.
        overridden: The keys that were changed to make them.

    Returns:
        A sentence for each unused setting of a `source` that was loaded or saved before, and so may hold what an
        earlier swap left behind.
    """
    written, tables = written_settings(source), [unused(config) for config in configs]
    given = {*overridden, *(key for key, value in written.items() if value is not None)}
    was_saved = _was_saved(source, written)
    found: dict[str, tuple[str, bool]] = {}
    for config, uses in zip(configs, tables, strict=True):
        settings, changed = all_settings(config), changed_settings(config)
        for key in sorted(given - found.keys()):
            if (use := _reason(key, uses)) is None or not all(_reason(key, others) for others in tables):
                continue
            is_chosen = use.choice in (overridden if key in overridden else given)
            value = settings.get(use.choice)
            # Even at its default value, a method's setting shows that the user expects the method.
            expects_method = use.swappable and not is_chosen and (key in changed or value is not None)
            if expects_method or (key in changed and not use.swappable):
                reason = f"without {use.choice}" if value is None else f"with {use.choice} = {_shown(value)}"
                found[key] = f"{key} does nothing {reason}", key in overridden or (expects_method and not was_saved)
    for uses in _as_written(source) if found else []:
        found = {key: problem for key, problem in found.items() if key in overridden or _reason(key, uses)}
    was_loaded = was_saved or isinstance(source, Config)
    if refused := [text for text, is_mistake in found.values() if is_mistake or not was_loaded]:
        raise InputError(f"{'; '.join(refused)}. Make the choice that uses the setting, or leave the setting out")
    return [text for text, _ in found.values()]


def _was_saved(source: ConfigSource, written: Mapping[str, Any]) -> bool:
    """Whether `source` lists every setting, as a saved config or a cell's does, and so hides which were typed."""
    optional = {f"client.{key}" for key in Config().client.from_optimizer}
    if written.keys() | optional >= all_settings(Config()).keys():
        return True
    return not isinstance(source, Config | Mapping) and find_config(source).with_name("summary.json").is_file()


def _as_written(source: ConfigSource) -> Iterator[list[Use]]:
    """What `source`, and each of its arms, leaves unused. It may be valid only with its overrides."""
    with suppress(InputError):
        config = load_config(source)
        yield unused(config)
        yield from (unused(load_config(config, arm.set)) for arm in config.arm)


def _reason(key: str, uses: Sequence[Use]) -> Use | None:
    return next((use for use in uses if is_under(key, use.prefixes)), None)


def _shown(value: Any) -> str:
    return json.dumps(value[0] if isinstance(value, list) and len(value) == 1 else value, ensure_ascii=False)
