"""docs/config.md, made from the schema: `python -m fedalign.config.reference > docs/config.md`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

import tomli_w
from pydantic.fields import FieldInfo

from fedalign.config.base import OneOf, Section
from fedalign.config.keys import subsection
from fedalign.config.schema import Arm, Config

_INTRODUCTION = """\
# Config reference

<!-- Made from the schema by `make docs`; a test fails if it is stale. -->

`CONFIG` is a TOML file, a run folder, or the name of a ready experiment (`fedalign list`). Every key has a default.
A setting that would do nothing, such as `model.depth` on the CNN or `strategy.mask_ratio` with no strategy named, is
refused, unless an arm or `--vary` uses it or it was in use until a `--set` swapped its choice. A config that names
one method may keep another's settings, so that a swap is one key.

- `--set KEY=VALUE` takes a TOML value, a bare word, or a list of bare words such as `[snr,head]`.
- A table's name stands for its `name` key: `--set strategy=fedpnu`.
- Keys and names may be in any case, with `-` or `_`: `mask-ratio`, `CIFAR-10`, `FedPFN`. Numbers may be quoted.
- Paths may use `~` and `$VARIABLE`. A relative one starts at the config's folder, or with `--set` at the working
  directory.
- Settings are saved and shown, so a token, a password or a URL with credentials is refused. Pass it in an
  environment variable, such as `HF_TOKEN`.
- A config is UTF-8 text of at most 1 MiB. A run whose copies of the model would not fit in memory is refused.
- **A `package.module:name` path imports and runs that code.** Read a stranger's config before you run it.
  A module in the working directory is found.
"""
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def render() -> str:
    tables = [*_tables(Config, "", {}), *_tables(Arm, "[arm]", {})]
    return "\n".join([_INTRODUCTION, *tables])


def _tables(section: type[Section], table: str, listed: dict[str, str]) -> Iterator[str]:
    """The Markdown for `section` and its subtables. `listed` maps each row of an earlier sibling to its heading."""
    inner = {name: found for name in section.model_fields if (found := subsection(section, name))}
    heading = f"`[{table}]`" if table else "Top level"
    rows, repeated = [], defaultdict(list)
    for name, field in section.model_fields.items():
        if name in (*inner, "arm"):
            continue
        if (first := listed.setdefault(row := _row(name, field), heading)) == heading:
            rows.append(row)
        else:
            repeated[first].append(f"`{name}`")
    yield f"## {heading}\n"
    if rows:
        yield "\n".join(["| Key | Default | Values | Meaning |", "|---|---|---|---|", *rows, ""])
    for first, names in repeated.items():
        yield f"As in {first}: {', '.join(names)}.\n"
    siblings: dict[str, str] = {}
    for name, found in inner.items():
        yield from _tables(found, f"{table}.{name}".lstrip("."), siblings if table else {})


def _row(name: str, field: FieldInfo) -> str:
    values = [text for rule in _rules(field) for text in _describe(rule)]
    meaning = " ".join((field.description or "").split())
    return f"| `{name}` | {_default(field)} | {', '.join(values)} | {meaning} |"


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default is None:
        return "required" if field.is_required() else "unset"
    text = "{}" if field.default == {} else tomli_w.dumps({"x": field.default}).removeprefix("x = ")
    return f"`{' '.join(text.split()).replace('[ ', '[').replace(', ]', ']')}`"


def _rules(part: Any) -> Iterator[Any]:
    """Every annotation on a field, however deeply its type nests them."""
    yield part
    for child in [*part.metadata, part.annotation] if isinstance(part, FieldInfo) else get_args(part):
        yield from _rules(child)


def _describe(rule: Any) -> list[str]:
    if isinstance(rule, OneOf):
        return [f"`{name}`" for name in rule.names] + (["an import path"] if rule.importable else [])
    return [f"{sign} {getattr(rule, key):.10g}" for key, sign in _BOUNDS.items() if hasattr(rule, key)]


if __name__ == "__main__":
    print(render(), end="")
