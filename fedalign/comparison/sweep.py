"""Lay a comparison's settings out as a grid: one key's values across, and the other keys down."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fedalign.report.words import capitalised, key_words, proper, setting_words, settings_in

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


@dataclass(frozen=True)
class Sweep:
    """The settings of a comparison, as a grid.

    Attributes:
        key: The key whose values go across. It is "" if those values are names, such as those of data sets.
        values: The values of `key`. Numbers are in rising order.
        rows: For each combination of the other keys, in words, the label of its setting at each of the `values`.
    """

    key: str
    values: list[str]
    rows: dict[str, list[str]]

    @property
    def is_numeric(self) -> bool:
        return _are_numbers(self.values)

    @property
    def title(self) -> str:
        """What goes across, as the label of an axis."""
        return capitalised(key_words(self.key)) if self.key else "Setting"

    @property
    def ticks(self) -> list[str]:
        return list(map(proper, self.values))

    @property
    def headings(self) -> list[str]:
        """Each value with its key, as in "Mask ratio = 0.2"."""
        return [capitalised(setting_words(self.key, value)) for value in self.values]


def find_sweep(groups: Iterable[str]) -> Sweep | None:
    """The grid of the settings whose labels are `groups`, if there are several.

    A numeric key goes across if there is one, and among several the key with the most values.
    """
    parsed = {label: settings_in(label) for label in groups}
    if len(parsed) < 2:
        return None
    grids = [_across(parsed, place) for place in reversed(range(min(map(len, parsed.values()))))]
    # A value that holds a comma cannot be told from two settings.
    whole = Sweep("", list(parsed), {"": list(parsed)})
    return max(filter(None, grids), key=lambda grid: (grid.is_numeric, len(grid.values)), default=whole)


def _across(parsed: dict[str, list[tuple[str, str]]], place: int) -> Sweep | None:
    """The grid with each label's setting at `place` across. None if that setting is constant, or leaves holes."""
    rows: dict[str, dict[str, str]] = {}
    for label, settings in parsed.items():
        others = ", ".join(setting_words(*setting) for at, setting in enumerate(settings) if at != place)
        rows.setdefault(others, {})[settings[place][1]] = label
    values = list(dict.fromkeys(value for row in rows.values() for value in row))
    if len(values) < 2 or any(len(row) < len(values) for row in rows.values()):
        return None
    if _are_numbers(values):
        values.sort(key=float)
    key = max(settings[place][0] for settings in parsed.values())
    return Sweep(key, values, {others: [row[value] for value in values] for others, row in rows.items()})


def _are_numbers(values: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, values))
