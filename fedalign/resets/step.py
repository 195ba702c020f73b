"""What a reset is given: the aggregated weights to edit, and what is known about the units."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedalign.neurons import Activity, Axis, Neurons, State
from fedalign.neurons.groups import Role

Units = Mapping[str, Tensor]
"""Unit indices by group name."""


@dataclass
class ResetStep:
    """One reset's turn in one round. Entries under a fixed mask are put back afterwards, whatever it does."""

    round: int
    state: State
    """A private copy of the global model, to edit."""
    initial: Mapping[str, Tensor]
    """The run's first weights."""
    generator: torch.Generator
    """Seeded from the run's seed, the reset's name and the round."""
    memory: dict[str, Tensor]
    """The reset's own tensors, kept between rounds and in checkpoints."""
    _trace: Callable[[], Neurons]
    _draw: Callable[[], State]
    _activations: Mapping[str, Tensor]
    details: dict[str, Any] = field(default_factory=dict)
    """Plain values for the round's metrics."""
    marked: dict[str, set[int]] = field(default_factory=dict)
    """The units that were reset, by group."""

    @property
    def neurons(self) -> Neurons:
        return self._trace()

    @cached_property
    def fresh(self) -> State:
        """A new initialisation, from calling the model's factory again."""
        return {name: tensor.to(self.state[name]) for name, tensor in self._draw().items()}

    def activity(self, group: str) -> Activity:
        """What the group's units did in this round's training, over all clients."""
        return Activity.of(self._activations, group)

    def mark(self, units: Units) -> None:
        """Count the units as reset, and have the server's optimiser forget all of their entries."""
        for name, chosen in units.items():
            if held := self.neurons[name].held:
                raise ValueError(f"the units of {name} are held fixed: {held}")
            if len(chosen):
                self.marked.setdefault(name, set()).update(torch.arange(self.neurons[name].size)[chosen].tolist())

    def recycle(self, units: Units) -> None:
        """Redraw the units' incoming weights and normalisation, and zero their biases and outgoing weights."""
        self.mark(units)
        for axis, chosen in axes_of(self.neurons, units, "incoming", "scale", "shift", "mean", "variance"):
            set_rows(axis, self.state[axis.tensor], chosen, axis.read(self.fresh[axis.tensor])[chosen])
        # Zeroing comes last: a later layer's redraw would fill an earlier unit's outgoing weights again.
        for axis, chosen in axes_of(self.neurons, units, "bias", "outgoing"):
            set_rows(axis, self.state[axis.tensor], chosen, 0)


def axes_of(neurons: Neurons, units: Units, *roles: Role) -> Iterator[tuple[Axis, Tensor]]:
    """Each axis with one of `roles`, or with any if none is given, beside its group's chosen units."""
    for name, chosen in units.items():
        if len(chosen):
            for axis in neurons[name].with_role(*roles) if roles else neurons[name].axes:
                yield axis, chosen


def set_rows(axis: Axis, tensor: Tensor, chosen: Tensor, values: Tensor | float) -> None:
    rows = axis.read(tensor).clone()
    rows[chosen] = values
    axis.write(tensor, rows)


def entries_of(neurons: Neurons, units: Units, state: Mapping[str, Tensor], *roles: Role) -> dict[str, Tensor]:
    """For each tensor that the units have entries in, a mask of those entries."""
    masks: dict[str, Tensor] = {}
    for axis, chosen in axes_of(neurons, units, *roles):
        if axis.tensor not in masks:
            masks[axis.tensor] = torch.zeros_like(state[axis.tensor], dtype=torch.bool)
        set_rows(axis, masks[axis.tensor], chosen, True)
    return masks
