"""Annotations for a setting that only some choices use. `usage.py` reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PATH = "an import path"


@dataclass(frozen=True)
class UsedIf:
    """The setting has an effect only if `test` holds for its table.

    Attributes:
        choice: The key of that table to name as the reason.
        swappable: The setting plainly belongs to one method, so a config that names another method may keep it.
    """

    choice: str
    test: Callable[[Any], object]
    swappable: bool = False


def used_with(choice: str, *names: str, swappable: bool = False) -> UsedIf:
    """The setting has an effect only if the key `choice` of its table is one of `names`, or is a list with one of them.

    `PATH` among the `names` stands for any import path.
    """

    def test(table: Any) -> bool:
        chosen = getattr(table, choice)
        return any((PATH if ":" in one else one) in names for one in ([chosen] if isinstance(chosen, str) else chosen))

    return UsedIf(choice, test, swappable)


def used_if_set(choice: str, *, swappable: bool = False) -> UsedIf:
    """The setting has an effect only if the key `choice` of its table is neither unset, false, zero nor empty."""
    return UsedIf(choice, lambda table: getattr(table, choice), swappable)
