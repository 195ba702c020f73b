"""Which label a class name gets, so that every layout of a data set agrees."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence

from fedalign.data.readers.base import Wanted
from fedalign.errors import InputError


def clean_name(name: str) -> str:
    """Valid text in one Unicode form: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "replace").decode())


def sorted_names(names: Sequence[str]) -> list[str]:
    """Alphabetical, as torchvision has it, except that numbers go by value."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def default_classes(wanted: Wanted) -> list[str] | None:
    if wanted.classes:
        return list(wanted.classes)
    return None if wanted.num_classes is None else [str(label) for label in range(wanted.num_classes)]


def label_classes(
    names: Sequence[str], wanted: Wanted, origin: object, *, numbered: bool
) -> tuple[list[str], list[int]]:
    """The class list, and the label of each of `names`. `numbered` says that a file already gave them this order."""
    names = list(names)
    if wanted.classes and sorted(map(_letters, names)) == sorted(map(_letters, wanted.classes)):
        published = [_letters(name) for name in wanted.classes]
        return list(wanted.classes), [published.index(_letters(name)) for name in names]
    wordnet = wanted.name == "tiny-imagenet" and all(re.fullmatch(r"n\d+", name) for name in names)
    if wanted.num_classes not in (None, len(names)) and not wordnet:
        raise InputError(
            f"{origin} has {len(names)} classes, but {wanted.name} has {wanted.num_classes}; "
            'for a data set of your own, set data.name = "folder"'
        )
    if numbered and not wordnet:
        return names, list(range(len(names)))
    ordered = sorted_names(names)
    label_of = {name: label for label, name in enumerate(ordered)}
    by_number = ordered == [str(label) for label in range(len(names))]
    return list(wanted.classes) if wanted.classes and by_number else ordered, [label_of[name] for name in names]


def match_classes(names: Sequence[str], used: Collection[object], known: list[str], origin: object) -> dict[int, int]:
    """For a part of a data set that lists its own class `names`: where each label that it has `used` is in `known`.

    `known` starts as the training classes, and a class that it lacks is added to it.
    """
    exact, loose = ({spell(name): place for place, name in enumerate(known)} for spell in (clean_name, _letters))
    loose = loose if len(loose) == len(known) else {}
    places = [exact.get(clean_name(name), loose.get(_letters(name))) for name in names]
    if list(names) == known:
        places = list(range(len(known)))  # which also holds where two classes share a name
    elif all(place is None for place in places) or not all(label in range(len(names)) for label in used):
        warnings.warn(
            f"{origin} lists other classes than the training split ({', '.join(names[:3])}, …) that cannot be "
            "matched by name, so its labels are read as the training split's numbers",
            stacklevel=1,
        )
        places = list(range(len(known)))
    for label, place in enumerate(places):
        if place is None and label in used:
            places[label] = len(known)
            known.append(names[label])
    return {label: place for label, place in enumerate(places) if place is not None}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
