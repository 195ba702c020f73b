"""What all config sections share: strict keys, forgiving spellings, and marks for when a setting is used."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import CoreSchema, core_schema

IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
PATH = "an import path"


class Section(BaseModel):
    """A table of the config. Each field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


def squash(word: str) -> str:
    """Drop case and separators, so that `CIFAR-10` and `cifar10` are one word."""
    return re.sub(r"[\s_-]", "", word).lower()


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The `known` name that `word` is most likely a misspelling of, if any."""
    spellings = {squash(name): name for name in known}
    close = difflib.get_close_matches(squash(word), spellings, n=1)
    return spellings[close[0]] if close else None


@dataclass(frozen=True)
class OneOf:
    """Annotates a string as one of `names` in any spelling or, with `importable`, a "module:name" path."""

    names: tuple[str, ...]
    importable: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.match, handler(source))

    def match(self, word: str) -> str:
        if self.importable and IMPORT_PATH.fullmatch(word.strip()):
            return word.strip()
        for name in self.names:
            if squash(name) == squash(word):
                return name
        guess = nearest(word, self.names)
        hint = f"did you mean {guess!r}? " if guess else ""
        choices = ", ".join(self.names) + (', or "package.module:name"' if self.importable else "")
        raise ValueError(f"{hint}the choices are {choices}")


def or_word(word: str, number: str) -> WrapValidator:
    """A validator for a setting that is a number or `word`, in any case. `number` describes the range in errors."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(word if isinstance(value, str) and squash(value) == word else value)
        except ValueError:
            raise ValueError(f'should be {number}, or "{word}"') from None

    return WrapValidator(check)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def as_list(value: Any) -> Any:
    """Let one value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]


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
