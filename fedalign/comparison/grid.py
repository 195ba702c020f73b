"""Grids of settings, as `--vary`, `--tune` and an arm's `tune` give them."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from fedalign.config.keys import canonical_key, flatten
from fedalign.config.loading import parse_assignment
from fedalign.errors import InputError

Grid = dict[str, list[Any]]
GridSource = Mapping[str, Any] | Iterable[str]


def read_grid(source: GridSource, option: str) -> Grid:
    """Read a grid from "KEY=A,B" strings, or from a mapping of keys to lists. Errors name the `option`."""
    if isinstance(source, Mapping):
        entries = [
            (key, list(values) if isinstance(values, list | tuple | range) else [values])
            for key, values in flatten(source).items()
        ]
    else:
        entries = [_parse(text, option) for text in ([source] if isinstance(source, str) else source)]
    grid: Grid = {}
    for key, values in entries:
        check_key(key, option)
        if key in grid:
            raise InputError(f"{option} names {key} twice; list all of its values once, as in {key}=A,B")
        if not values:
            raise InputError(f"{option} gives {key} no values")
        grid[key] = values
    return grid


def check_key(key: str, option: str) -> None:
    if key == "seed":
        raise InputError(f"{option} cannot change seed, because arms are paired by seed; use --seeds")
    if key == "arm":
        raise InputError(f"{option} cannot change the arms themselves")


def grid_size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination. An empty grid has one point, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _parse(text: str, option: str) -> tuple[str, list[Any]]:
    key, equals, values = text.partition("=")
    if not equals:
        raise InputError(f"{option} expects KEY=A,B, as in client.lr=0.01,0.03, not {text!r}")
    return canonical_key(key), [parse_assignment(f"{key}={item}")[1] for item in _split(values) if item.strip()]


def _split(text: str) -> list[str]:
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
