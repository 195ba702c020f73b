"""One call of a torch function, as the tracing rules see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from fedalign.neurons.groups import Site
from fedalign.neurons.ledger import Layout, Ledger
from fedalign.neurons.permuting import tensors_in


class NotUnderstoodError(Exception):
    """A rule does not cover this use of its function."""


@dataclass(frozen=True)
class Call:
    function: str
    index: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    input_shape: tuple[int, ...]
    """Of the first tensor, before the call, which may have changed it in place."""
    output: Tensor
    ledger: Ledger
    layouts: dict[int, Layout]
    outputs: Sequence[Tensor] = ()
    """`output` and any that follow it."""
    func: Callable[..., Any] | None = None

    @property
    def is_in_place(self) -> bool:
        return self.function.endswith("_") and not self.function.endswith("__")

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in([self.args, self.kwargs])

    @property
    def name(self) -> str:
        """The same for `add`, `add_` and `__add__`."""
        return self.function.strip("_")

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def layout_of(self, value: object) -> Layout | None:
        return self.layouts.get(id(value))

    @property
    def layout(self) -> Layout:
        """Of the first argument."""
        layout = self.layout_of(self.arg(0, "input"))
        if layout is None:
            raise NotUnderstoodError
        return layout

    def site(self, side: Literal["input", "output"], dim: int = 0, size: int = 0, **details: Any) -> Site:
        return Site(self.function, self.index, side, dim, size, **details)


Rule = Callable[[Call], Layout | None]
"""Gives the layout of a call's first output, or None if no order of the units changes that output."""


def require(condition: bool) -> None:
    if not condition:
        raise NotUnderstoodError
