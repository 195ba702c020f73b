"""The bookkeeping of a trace: each call, the units that each tensor carries, and which groups turned out to be one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fedalign.neurons.groups import Axis, Kind, Layer, Neurons, Role, Site, UnitGroup
from fedalign.neurons.permuting import tensors_in

Stage = Literal["post", "affine"]


@dataclass(eq=False)
class Draft:
    """A group while it is being traced. Drafts with the same `root` are one group."""

    size: int
    name: str | None = None
    held: str | None = None
    parent: "Draft | None" = None
    is_output: bool = False
    axes: list[Axis] = field(default_factory=list)
    sites: list[tuple[Stage, Site]] = field(default_factory=list)
    limits: list[tuple[int, bool]] = field(default_factory=list)
    """Each constraint's number of blocks, and whether whole blocks may move."""
    kind: Kind = "units"
    is_divided: bool = False
    """Its units were cut into attention heads, whose group stands in for it."""
    partners: tuple[int, ...] | None = ()
    ungated: tuple[str, ...] = ()
    """`partners` and `ungated` are as in `UnitGroup`."""

    @property
    def root(self) -> "Draft":
        draft = self
        while draft.parent is not None:
            draft = draft.parent
        return draft


class Segment(NamedTuple):
    """A run of one group's units along a dimension, with `block` entries for each unit."""

    draft: Draft
    block: int = 1
    activated: bool = False
    negated: bool = False
    gain: str | None = None

    @property
    def length(self) -> int:
        return self.draft.size * self.block


class UnitLayout(NamedTuple):
    """Dimension `dim` of a tensor is these segments, end to end."""

    dim: int
    segments: tuple[Segment, ...]
    source: Site | None = None
    """Set while the tensor is still a layer's direct output."""

    def placed(self) -> Iterator[tuple[int, Segment]]:
        offset = 0
        for segment in self.segments:
            yield offset, segment
            offset += segment.length

    @property
    def is_plain(self) -> bool:
        return len(self.segments) == 1 and self.segments[0].block == 1

    @property
    def is_heads(self) -> bool:
        return self.segments[0].draft.kind == "heads"

    def scaled_by(self, gain: str | None) -> "UnitLayout":
        return self._replace(segments=tuple(segment._replace(gain=gain) for segment in self.segments))


class Pieces(NamedTuple):
    """A tensor made from the outputs of one layer, `draft`. The other fields have that tensor's shape."""

    draft: Draft
    low: Tensor
    high: Tensor
    """The first and last of the units behind each entry."""
    met: Tensor
    """Equal for entries that met the same entries of other tensors, such as a table of rotary angles."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Pieces":
        return Pieces(self.draft, change(self.low), change(self.high), change(self.met))


class Ledger:
    """Collects the groups and layers of one trace, over a model with this `state`."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.layers: list[Layer] = []
        self.pieces: dict[int, Pieces] = {}
        self.stacks: dict[int, list[UnitLayout]] = {}
        """For a recurrent module's last states: the layout of each layer and direction."""
        self._names: dict[int, list[str]] = {}
        for name, tensor in state.items():
            self._names.setdefault(id(tensor), []).append(name)
        self._drafts: list[Draft] = []
        self._claims: dict[tuple[int, int], UnitLayout] = {}
        self._pinned: dict[str, str] = {}

    def name_of(self, tensor: object) -> str | None:
        return self._names.get(id(tensor), [None])[0]

    def new(
        self, dim: int, size: int, name: str | None = None, held: str | None = None, kind: Kind = "units"
    ) -> UnitLayout:
        self._drafts.append(Draft(size, name, held, kind=kind))
        return UnitLayout(dim, (Segment(self._drafts[-1]),))

    def joined_with(self, draft: Draft) -> list[Draft]:
        """The drafts that are one group with `draft` so far, itself included."""
        return [other for other in self._drafts if other.root is draft.root]

    def fixed(self, dim: int, size: int) -> UnitLayout:
        """The layout of values that are not units, such as pixels."""
        return self.new(dim, size, held="they line up with values that cannot move, such as the inputs")

    def hold(self, layout: UnitLayout, reason: str) -> None:
        for segment in layout.segments:
            segment.draft.held = segment.draft.held or reason

    def pin(self, tensor: Tensor, reason: str) -> None:
        """Hold every group that has, or will have, an axis on this parameter."""
        for name in self._names.get(id(tensor), ()):
            self._pinned.setdefault(name, f"{name} {reason}")

    def join(self, first: UnitLayout, second: UnitLayout) -> None:
        """Make one group of two layouts that meet entry by entry, since their units must move together."""
        cuts = [[(part.draft.size, part.block) for part in layout.segments] for layout in (first, second)]
        if cuts[0] != cuts[1]:
            for layout in (first, second):
                self.hold(layout, "they line up with units that are laid out differently")
            return
        for one, other in zip(first.segments, second.segments, strict=True):
            if one.draft.root is not other.draft.root:
                other.draft.root.parent = one.draft.root

    def claim(self, tensor: Tensor | None, dim: int, role: Role, layout: UnitLayout, conv_groups: int = 1) -> None:
        """Record that a parameter's dimension runs over `layout`. A shared parameter joins all of its uses."""
        if tensor is None:
            return
        if id(tensor) not in self._names:
            self.hold(layout, "they meet a tensor that is computed, or is not in the state dict")
        elif (id(tensor), dim) in self._claims:
            self.join(self._claims[id(tensor), dim], layout)
        else:
            self._claims[id(tensor), dim] = layout
            for offset, (draft, block, *_, gain) in layout.placed():
                axis = Axis("", dim, role, draft.size, offset, block, conv_groups)
                axis = replace(axis, gain=gain) if role in ("outgoing", "shift") else axis
                draft.axes += [replace(axis, tensor=name) for name in self._names[id(tensor)]]

    def finish(self, unused: tuple[str, ...], weights: Iterable[str] = ()) -> Neurons:
        """Merge the drafts into groups. `weights` names the matrices and kernels that the pass read."""
        members: dict[Draft, list[Draft]] = {}
        for draft in self._drafts:
            members.setdefault(draft.root, []).append(draft)
        groups = [group for drafts in members.values() if (group := self._merge(drafts))]
        named = (drafts for drafts in members.values() if any(draft.name for draft in drafts))
        known = {axis.tensor for drafts in named for draft in drafts for axis in draft.axes}
        return Neurons(tuple(groups), tuple(self.layers), unused, tuple(name for name in weights if name not in known))

    def _merge(self, drafts: list[Draft]) -> UnitGroup | None:
        name = next((draft.name for draft in drafts if draft.name), None)
        axes = tuple(axis for draft in drafts for axis in draft.axes)
        is_read = any(axis.role == "outgoing" for axis in axes)
        is_output = any(draft.is_output for draft in drafts)
        if name is None or (is_output and not is_read) or all(draft.is_divided for draft in drafts):
            return None
        reasons = [draft.held for draft in drafts] + [self._pinned.get(axis.tensor) for axis in axes]
        reasons += ["they are among the model's outputs" if is_output else None]
        reasons += [None if is_read else "no layer was seen to read them"]
        limits = {limit for draft in drafts for limit in draft.limits if limit[0] > 1}
        sites = dict.fromkeys(entry for draft in drafts for entry in draft.sites)
        post, affine = (tuple(site for at, site in sites if at == stage) for stage in ("post", "affine"))
        return UnitGroup(
            name,
            drafts[0].size,
            axes,
            post,
            affine,
            blocks=math.lcm(*(blocks for blocks, _ in limits)),
            blocks_move=len(limits) == 1 and all(moves for _, moves in limits),
            held=next(filter(None, reasons), None),
            kind=next((draft.kind for draft in drafts if draft.kind != "units"), "units"),
            partners=drafts[0].partners,
            ungated=tuple(name for draft in drafts for name in draft.ungated),
        )


def add_sites(layout: UnitLayout, stage: Stage, site: Site) -> None:
    """Give every segment its own part of `site`."""
    for offset, segment in layout.placed():
        part = replace(site, dim=layout.dim, size=segment.draft.size, offset=offset, block=segment.block)
        if segment.negated and site.activation == "relu":
            part = replace(part, activation="crelu")
        segment.draft.sites.append((stage, part))


class NotUnderstoodError(Exception):
    """A rule does not cover this use of its function."""


@dataclass(frozen=True)
class Call:
    """One call of a torch function, as the tracing rules see it."""

    function: str
    index: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    input_shape: tuple[int, ...]
    """The first tensor's shape before the call, which may have changed that tensor in place."""
    output: Tensor
    ledger: Ledger
    layouts: dict[int, UnitLayout]
    outputs: Sequence[Tensor] = ()
    """Every output tensor, of which `output` is the first."""
    func: Callable[..., Any] | None = None

    @property
    def is_in_place(self) -> bool:
        return self.function.endswith("_") and not self.function.endswith("__")

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in([self.args, self.kwargs])

    @property
    def name(self) -> str:
        """The function's name without underscores, so the same for `add`, `add_` and `__add__`."""
        return self.function.strip("_")

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def layout_of(self, value: object) -> UnitLayout | None:
        return self.layouts.get(id(value))

    @property
    def layout(self) -> UnitLayout:
        """The layout of the first argument."""
        layout = self.layout_of(self.arg(0, "input"))
        if layout is None:
            raise NotUnderstoodError
        return layout

    def site(self, side: Literal["input", "output"], dim: int = 0, size: int = 0, **details: Any) -> Site:
        return Site(self.function, self.index, side, dim, size, **details)


Rule = Callable[[Call], UnitLayout | None]
"""Gives the layout of a call's first output, or None if no order of the units changes that output."""


def require(condition: bool) -> None:
    if not condition:
        raise NotUnderstoodError
