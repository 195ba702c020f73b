"""The description of a model's neurons: which tensor axes move together, and where their values can be seen."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

State = dict[str, Tensor]
Permutations = dict[str, Tensor]
"""For each group's name, an int64 order: unit i of the result is unit `order[i]` of the original."""

Role = Literal["incoming", "bias", "scale", "shift", "mean", "variance", "outgoing"]
Part = Literal["query", "key", "value"]
Kind = Literal["units", "recurrent", "stream", "heads"]
RECTIFIERS = ("relu", "relu6")


@dataclass(frozen=True)
class Axis:
    """The slice of one `state_dict` tensor, named `tensor`, that belongs to a group's `size` units.

    Unit u owns `block` entries of dimension `dim`, from `offset + u * block`. An offset comes from a concatenation
    and a block from a flatten. `role` says what the entries are to the unit, such as its "incoming" weights.
    The keys and values of grouped queries have a smaller `size` than their group: one for each of its blocks.
    """

    tensor: str
    dim: int
    role: Role
    size: int
    offset: int = 0
    block: int = 1
    conv_groups: int = 1
    """Above 1 for a grouped convolution's input axis, where each share of the filters reads its own units."""
    part: Part | None = None
    """For attention heads: which of their projections this is. None for the output's."""
    gain: str | None = field(default=None, compare=False)
    """For a reader or a shift: the tensor that scaled the units last, as a normalisation's gain does."""

    @property
    def is_statistic(self) -> bool:
        """Whether this is a running mean or variance, which is permuted but never scored."""
        return self.role in ("mean", "variance")

    def read(self, tensor: Tensor) -> Tensor:
        """This axis's entries of `tensor`, as a matrix with a row for each unit. It may share memory with `tensor`."""
        return self._view(tensor).reshape(self.size, -1)

    def write(self, tensor: Tensor, rows: Tensor) -> None:
        """Copy `rows`, a matrix like the one that `read` returns, into `tensor` in place."""
        view = self._view(tensor)
        view.copy_(rows.reshape(view.shape))

    def _view(self, tensor: Tensor) -> Tensor:
        if self.conv_groups > 1:
            return tensor.unflatten(0, (self.conv_groups, -1)).transpose(1, 2)
        return tensor.narrow(self.dim, self.offset, self.size * self.block).movedim(self.dim, 0)


@dataclass(frozen=True)
class Site:
    """A place in the forward pass where a group's values can be read.

    It is one `side` of call number `call`, counted from 0, of the torch function named `function`.
    `dim`, `size`, `offset` and `block` locate the units in that tensor, as in `Axis`.
    """

    function: str
    call: int
    side: Literal["input", "output"]
    dim: int
    size: int
    offset: int = 0
    block: int = 1
    activation: str = "identity"
    """The non-linearity, such as "relu", "tanh" or "crelu" (the negated half)."""
    weight: str | None = None
    bias: str | None = None
    """At an affine site, the tensors whose first dimension scales and shifts the values."""

    def units(self, tensor: Tensor) -> Tensor:
        """A view of the group's values in `tensor`, of shape (examples, units, positions...)."""
        if tensor.shape[self.dim] != self.size:
            tensor = tensor.narrow(self.dim, self.offset, self.size * self.block)
        if self.dim != 1:
            tensor = tensor.movedim(self.dim, 1)
        return tensor if self.block == 1 else tensor.unflatten(1, (self.size, self.block))


@dataclass(frozen=True)
class UnitGroup:
    """`size` hidden units, and the tensor `axes` that must be permuted together to reorder them.

    `name` is that of the first layer that writes the units.
    """

    name: str
    size: int
    axes: tuple[Axis, ...]
    post: tuple[Site, ...] = ()
    """The output of each non-linearity, or the input of each reader that has none before it."""
    affine: tuple[Site, ...] = ()
    """The output of each layer that writes the units, or of the normalisation that directly follows it."""
    blocks: int = 1
    """Units stay inside this many equal, contiguous blocks (GroupNorm, grouped convolutions)."""
    blocks_move: bool = False
    """Whether whole blocks may also change places, as under GroupNorm."""
    held: str | None = None
    """Why the units must stay where they are, or None if they may move."""
    kind: Kind = "units"
    """A "stream" is what an embedding or attention writes to. In a group of "heads", a unit is a whole head.
    Under grouped queries it is a query head, and each of the `blocks` shares one key and value."""
    partners: tuple[int, ...] | None = field(default=(), repr=False)
    """For each entry of a head's query, the entry that rotary positions mix it with, or itself. Empty if none mix,
    and None if they are mixed in some other way, as by a norm."""
    ungated: tuple[str, ...] = field(default=(), repr=False)
    """In a gated unit such as SwiGLU: the weight and bias of the factor that passes through no non-linearity."""

    @property
    def has_neurons(self) -> bool:
        """Whether its units are neurons, which can be counted and reset. A stream's axes and heads are not."""
        return self.kind in ("units", "recurrent")

    def with_role(self, *roles: Role) -> tuple[Axis, ...]:
        """The axes that have one of `roles`."""
        return tuple(axis for axis in self.axes if axis.role in roles)

    @property
    def can_die(self) -> bool:
        """Whether a unit can stop firing, which needs a ReLU or ReLU6 at every `post` site."""
        return bool(self.post) and all(site.activation in RECTIFIERS for site in self.post)


@dataclass(frozen=True)
class Layer:
    """One call of a linear or convolution layer: its `name`, its `parameters` by name, and the site of its `inputs`."""

    name: str
    parameters: tuple[str, ...]
    inputs: Site


@dataclass(frozen=True)
class Neurons:
    """The result of `trace`: a model's hidden unit `groups` and its `layers`, both in the order of the forward pass.

    `neurons[name]` is the group with that name.
    """

    groups: tuple[UnitGroup, ...]
    layers: tuple[Layer, ...]
    unused: tuple[str, ...] = ()
    """Parameters that the traced pass never read, such as a head used only in training."""
    opaque: tuple[str, ...] = ()
    """Weights that it did read, in a way that is not understood. Any units inside them are in no group."""

    @property
    def free(self) -> tuple[UnitGroup, ...]:
        """The groups that may be permuted: those that are not held."""
        return tuple(group for group in self.groups if group.held is None)

    @property
    def notes(self) -> list[str]:
        """A sentence for the user about each part of the model that stays fixed."""
        notes = [f"the units of {group.name} are held fixed: {group.held}" for group in self.groups if group.held]
        if self.opaque:
            notes.append(f"tracing found no units in these weights, which stay as they are: {', '.join(self.opaque)}")
        if self.unused:
            notes.append(f"these parameters are not used in evaluation and stay as they are: {', '.join(self.unused)}")
        return notes

    def __getitem__(self, name: str) -> UnitGroup:
        for group in self.groups:
            if group.name == name:
                return group
        raise KeyError(name)
