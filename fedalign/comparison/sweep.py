"""Recognise a sweep: a comparison whose groups are the values of one numeric key."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# A plan keeps only each group's label, in which a number is written in full.
_LABEL = re.compile(r"([\w.-]+)=(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


@dataclass(frozen=True)
class Sweep:
    """The varied `key`, and each group's value of it as text, from the lowest to the highest."""

    key: str
    values: dict[str, str]


def find_sweep(groups: Iterable[str]) -> Sweep | None:
    """The sweep that these labels of `groups` spell, if there are at least two and they vary one number."""
    labels = set(groups)
    matches = [match for match in map(_LABEL.fullmatch, labels) if match]
    if len(matches) < max(2, len(labels)) or len({match[1] for match in matches}) > 1:
        return None
    matches.sort(key=lambda match: (float(match[2]), match[2]))
    return Sweep(matches[0][1], {match[0]: match[2] for match in matches})
