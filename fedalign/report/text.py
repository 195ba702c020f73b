"""Tables, counts and settings as short text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedalign.config import Config
from fedalign.util.objects import PREFIX


@dataclass(frozen=True)
class TextTable:
    """Cells of text. Columns after the first `text_columns` hold numbers.

    `bold` holds the (row, column) of cells to stress, and `label` is what a LaTeX document refers to the table by.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    text_columns: int = 1
    bold: frozenset[tuple[int, int]] = frozenset()
    label: str = ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 1_000) -> str:
    """The first `most` of `names` as a phrase.

    Examples:
        >>> listed(["a", "b", "c"]), listed(["a", "b", "c"], most=1)
        ('a, b and c', 'a and 2 more')
    """
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names or [""]
    return printable(f"{', '.join(first)} and {last}" if first else last)


def printable(text: str) -> str:
    """`text` on one line, without the control characters that a terminal or a file format would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def show(value: Any) -> str:
    """A setting's value as short text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "+".join(map(show, value)) or "[]"
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return "unset" if value is None else str(value).removeprefix(PREFIX)


def describe(settings: dict[str, Any]) -> str:
    """A label such as "fedpfn, client.lr=0.01". A method's name needs no key."""
    return ", ".join(
        show(value) if key.endswith(".name") and show(value) != "none" else f"{key.removesuffix('.name')}={show(value)}"
        for key, value in settings.items()
    )


def flat_settings(config: Config) -> dict[str, Any]:
    """Every setting under its dotted key."""

    def leaves(table: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, value in table.items():
            flat |= leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        return flat

    return leaves(config.model_dump(exclude={"arm"}), "")
