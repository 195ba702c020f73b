"""Dotted keys: their right spelling, and moving between them and nested tables."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, get_args

from pydantic.fields import FieldInfo

from fedalign.config.base import Section, nearest, squash
from fedalign.config.schema import Config
from fedalign.errors import InputError
from fedalign.runs.migrations.settings import REMOVED_KEYS
from fedalign.util.secrets import is_secret, redacted


def subsection(section: type[Section], name: str) -> type[Section] | None:
    """The class of the table `name` in `section`, or None if `name` is a plain key."""
    annotation = section.model_fields[name].annotation
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Every dotted key of the schema."""
    for name in section.model_fields:
        if inner := subsection(section, name):
            yield from all_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


# Every load of a config asks for each of its keys, and a run loads its config several times.
@lru_cache(maxsize=4096)
def canonical_key(key: str) -> str:
    """Spell a dotted key as the schema does. A table that has a `name` stands for it: `strategy` is `strategy.name`."""
    section = Config
    parts = key.strip().split(".")
    for depth, part in enumerate(parts):
        name = next((name for name in section.model_fields if squash(name) == squash(part)), None)
        if name is None:
            raise _unknown(key)
        parts[depth] = name
        inner: Any = subsection(section, name)
        if inner is None:
            # Only a table of keyword arguments has keys that the schema does not list.
            if depth < len(parts) - 1 and not name.endswith("args"):
                raise _unknown(key)
            return ".".join(parts)
        section = inner
    if "name" not in section.model_fields:
        raise InputError(f"{key!r} is a table; set one of its keys: {', '.join(section.model_fields)}")
    return ".".join([*parts, "name"])


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    """Whether `key` is one of the dotted `prefixes`, or lies in a table that one of them names.

    Examples:
        >>> is_under("protocol.graph_file", ["protocol.graph"]), is_under("model.args.width", ["model.args"])
        (False, True)
    """
    return f"{key}.".startswith(tuple(one.removesuffix(".") + "." for one in prefixes))


def upper_bound(key: str) -> float:
    """The number that the schema lets no value of the canonical `key` exceed; infinity if there is none."""
    section, parts = Config, iter(key.split("."))
    while inner := subsection(section, name := next(parts)):
        section = inner  # type: ignore[assignment]
    return min(_bounds(section.model_fields[name]), default=math.inf)


def _bounds(part: Any) -> Iterator[float]:
    """The upper limits anywhere within a field or an annotation."""
    yield from (limit for name in ("le", "lt") if isinstance(limit := getattr(part, name, None), int | float))
    inside = [part.annotation, *part.metadata] if isinstance(part, FieldInfo) else get_args(part)
    yield from (limit for inner in inside for limit in _bounds(inner))


def _unknown(key: str) -> InputError:
    for removed, instead in REMOVED_KEYS.items():
        if squash(removed) == squash(key):
            return InputError(f"{removed} no longer exists; {instead}")
    known = list(all_keys())
    table, _, last = key.rpartition(".")
    siblings = {name.rpartition(".")[2]: name for name in known if squash(name.rpartition(".")[0]) == squash(table)}
    elsewhere = [name for name in known if squash(name.rpartition(".")[2]) == squash(last)]
    # `alpha` is more likely the partition's than that of a method's own table.
    elsewhere = [name for name in elsewhere if name.count(".") < 2] or elsewhere
    initials = "".join(word[:1] for word in last.lower().replace("-", "_").split("_"))
    guess = (
        siblings.get(initials if len(initials) > 1 else "")
        or (elsewhere[0] if len(elsewhere) == 1 else None)
        or siblings.get(nearest(last, siblings) or "")
        or nearest(key, known)
    )
    hint = f"did you mean {guess!r}?" if guess else "docs/config.md lists the keys"
    return InputError(f"unknown key {redacted(key)!r}; {hint}")


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Nested or dotted settings, as one mapping from canonical dotted keys. A secret among them is refused."""
    flat: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for written, value in leaves(tables, ""):
        key = canonical_key(written)
        check_no_secret(key, value)
        if key in flat:
            raise InputError(f"{key} is set twice, as {spelled[key]!r} and as {written!r}")
        flat[key], spelled[key] = value, written
    return flat


def check_no_secret(key: str, value: Any) -> None:
    """Refuse a secret as a setting, because settings are saved, shown on pages and sent to every node."""
    if not is_secret(key, value):
        return
    if key == "arm" and isinstance(value, list):
        inner = (item for arm in value if isinstance(arm, Mapping) for item in leaves(arm, "arm."))
        key = next((name for name, one in inner if is_secret(name, one)), key)
    raise InputError(
        f"{key} holds a secret, and a run saves and shows its settings. Leave it out, and pass it in an environment "
        "variable: Hugging Face's libraries read HF_TOKEN, and your own code can read os.environ"
    )


def leaves(tables: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each value in the nested `tables`, with `prefix` and its dotted key as it is written."""
    for name, value in tables.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {parent} is set both as a value and as a table")
        table[last] = value
    return tables
