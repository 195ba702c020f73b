"""Read the grids of `--vary`, `--tune` and an arm's `tune` table."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from fedalign.config.keys import canonical_key, flatten
from fedalign.config.loading import parse_assignment
from fedalign.errors import InputError

Grid = dict[str, list[Any]]
"""The values of each key. A tuned key may have none, and then starts at the config's value."""
GridSource = Mapping[str, Any] | Iterable[str]


def read_grid(source: GridSource, option: str, *, is_tuned: bool = False) -> Grid:
    """Read a grid from "KEY=A,B" strings, or from a mapping of keys to lists. Errors name the `option`.

    In a grid that `is_tuned`, a bare "KEY", an empty list and None all give a key with no values.
    """
    if isinstance(source, Mapping):
        entries = [(key, _listed(values, is_tuned)) for key, values in flatten(source).items()]
    else:
        entries = [_parse(text, option, is_tuned) for text in ([source] if isinstance(source, str) else source)]
    grid: Grid = {}
    for key, values in entries:
        check_key(key, option)
        if key in grid:
            raise InputError(f"{option} names {key} twice; list all of its values once, as in {key}=A,B")
        if not values and not is_tuned:
            raise InputError(f"{option} gives {key} no values")
        grid[key] = values
    return grid


def check_key(key: str, option: str) -> None:
    """Refuse a `key` that no arm may change."""
    if key == "seed":
        raise InputError(f"{option} cannot change seed, because arms are paired by seed; use --seeds")
    if key == "arm":
        raise InputError(f"{option} cannot change the arms themselves")


def grid_size(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values() if values)


def points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination of the given values. A grid with none has one point, which changes nothing."""
    given = {key: values for key, values in grid.items() if values}
    return [dict(zip(given, values, strict=True)) for values in itertools.product(*given.values())]


def _listed(values: Any, is_tuned: bool) -> list[Any]:
    if values is None and is_tuned:
        return []
    return list(values) if isinstance(values, list | tuple | range) else [values]


def _parse(text: str, option: str, is_tuned: bool) -> tuple[str, list[Any]]:
    key, equals, given = text.partition("=")
    if not equals and not is_tuned:
        raise InputError(f"{option} expects KEY=A,B, as in client.lr=0.01,0.03, not {text!r}")
    if "," in key:
        raise InputError(f"{option} takes one key at a time; repeat it for each of {key}")
    values = [parse_assignment(f"{key}={item}")[1] for item in _split_values(given) if item.strip()]
    # More likely an empty shell variable than a wish to search.
    if equals and not values:
        raise InputError(f"{option} gives {canonical_key(key)} no values")
    return canonical_key(key), values


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "\"'" and (depth or not items[-1].strip()):
            quote = character
        elif character == "," and not depth:
            items.append("")
            continue
        else:
            depth += (character in "[{") - (character in "]}")
        items[-1] += character
    return items
