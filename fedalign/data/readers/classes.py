"""Give each class name its label, so that every layout and every spelling of a data set agrees."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from fedalign.config.data import DataSettings
from fedalign.data.readers.base import Wanted
from fedalign.errors import InputError

# Other single letters differ by case, as in handwriting.
_ABBREVIATIONS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
_TYPED = str.maketrans("‘’“”–", "''\"\"-", "\0\u200b\ufeff")


def clean_name(name: str) -> str:
    """`name` as valid text in one Unicode form, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "replace").decode())


def plain_name(name: str) -> str:
    """`name` without case, spaces, curly quotes, a final full stop, or a number's leading zeros."""
    plain = "".join(unicodedata.normalize("NFKC", name).translate(_TYPED).split()).removesuffix(".") or name
    return plain.lstrip("0") or "0" if plain.isdecimal() else plain.casefold()


def joined_names(counts: Mapping[str, int], origin: str, settings: DataSettings) -> dict[str, str]:
    """For each name in `counts`, the commonest name with the same `plain_name`. A note says what was joined."""
    groups = defaultdict(list)
    letters_have_case = not any(set(map(plain_name, counts)) <= letters for letters in _ABBREVIATIONS)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        plain = plain_name(name)
        groups[plain, letters_have_case and len(plain) == 1 and name.isupper()].append(name)
    # Where nothing else sets the names apart, as with the genotypes AA, Aa and aa, the spelling is the meaning.
    if len(groups) == 1 or not settings.join_names:
        return {name: name for name in counts}
    if pairs := [f"{name!r} as {names[0]!r}" for names in groups.values() for name in names[1:]]:
        more = f" and {len(pairs) - 3:,} more" if len(pairs) > 3 else ""
        warnings.warn(f"{origin}, read {', '.join(pairs[:3])}{more} (data.join_names)", stacklevel=1)
    return {name: names[0] for names in groups.values() for name in names}


def sorted_names(names: Sequence[str]) -> list[str]:
    """`names` in alphabetical order, as in torchvision, or by value if they are all numbers."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def default_classes(wanted: Wanted) -> list[str] | None:
    """The classes of a published data set whose files name none. None for a user's own data."""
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
    """Map the labels `used` by a split or file that lists its own class `names` to places in `known`.

    `known` starts as the training classes. A class that it lacks is appended to it.
    """
    exact, loose = ({spell(name): place for place, name in enumerate(known)} for spell in (clean_name, _letters))
    loose = loose if len(loose) == len(known) else {}
    places = [exact.get(clean_name(name), loose.get(_letters(name))) for name in names]
    is_unmatched = all(place is None for place in places)
    if list(names) == known or (is_unmatched and list(names) == [str(label) for label in range(len(known))]):
        places = list(range(len(known)))  # which also holds where two classes share a name
    elif is_unmatched or not all(label in range(len(names)) for label in used):
        raise InputError(
            f"{origin} lists the classes {', '.join(names[:3])}, …, by which its labels cannot be matched to the "
            f"training split's {', '.join(known[:3])}, …; give both splits the same class names"
        )
    for label, place in enumerate(places):
        if place is None and label in used:
            places[label] = len(known)
            known.append(names[label])
    return {label: place for label, place in enumerate(places) if place is not None}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
