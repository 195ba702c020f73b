"""What a reset is given: the aggregated weights to edit, what is known of the units, and freshly drawn weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.neurons import Activity, Axis, Neurons, State
from fedalign.neurons.groups import Role
from fedalign.seeding import seeded_globals

Units = Mapping[str, Tensor]
"""Unit indices by group name."""


class Draws:
    """Makes models with `make_model`, and redraws any trainable weights that the factory loads."""

    def __init__(self, make_model: Callable[[], nn.Module], seed: int) -> None:
        self._make_model, self._seed = make_model, seed
        first, second = (dict(self._made("compared", index).named_parameters()) for index in range(2))
        self._loaded = {name for name, weight in first.items() if _is_loaded(weight, second[name])}

    def model(self, *address: int | str) -> nn.Module:
        """A model whose weights depend on the seed and `address` alone."""
        model = self._made(*address)
        with torch.no_grad(), seeded_globals(self._seed, "redraw", *address):
            for prefix, layer in model.named_modules():
                own = dict(layer.named_parameters(prefix, recurse=False))
                if own.keys() & self._loaded:
                    _redraw(layer, [weight for name, weight in own.items() if name in self._loaded])
        return model

    def _made(self, *address: int | str) -> nn.Module:
        with seeded_globals(self._seed, "reset", *address):
            return self._make_model()


def _is_loaded(weight: Tensor, again: Tensor) -> bool:
    """Whether two seeds gave the same weight. A constant, such as a gain of one, is an initialisation instead."""
    return weight.requires_grad and torch.equal(weight, again) and bool((weight != weight.flatten()[:1]).any())


def _redraw(layer: nn.Module, loaded: list[Tensor]) -> None:
    """Redraw by the layer's own rule. If it has no rule, a matrix keeps its spread and a vector its mean."""
    if callable(reset := getattr(layer, "reset_parameters", None)) and not any(layer.children()):
        reset()
        return
    for weight in loaded:
        if weight.ndim > 1:
            weight.normal_(0, float(weight.std()))
        else:
            weight.fill_(weight.mean())


@dataclass
class ResetStep:
    """What a reset is called with in one `round`: the state to edit, and what is known about the units.

    Entries under a fixed mask are restored afterwards, whatever the reset does.
    """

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
        """The model's unit groups, from `trace`."""
        return self._trace()

    @cached_property
    def fresh(self) -> State:
        """A newly initialised state, from calling the model's factory again. It is drawn once for each step."""
        return {name: tensor.to(self.state[name]) for name, tensor in self._draw().items()}

    def activity(self, group: str) -> Activity:
        """The activation statistics of the group named `group` in this round's training, over all clients.

        They are the `examples`, and for each unit `fired`, its mean `magnitude` and ReDo's `score`.
        """
        return Activity.of(self._activations, group)

    def mark(self, units: Units) -> None:
        """Count `units` (indices by group name) as reset, and have the server's optimiser forget all their entries.

        It changes no weight. Raises ValueError for a group that is held fixed.
        """
        for name, chosen in units.items():
            if held := self.neurons[name].held:
                raise ValueError(f"the units of {name} are held fixed: {held}")
            if len(chosen):
                self.marked.setdefault(name, set()).update(torch.arange(self.neurons[name].size)[chosen].tolist())

    def recycle(self, units: Units) -> None:
        """Reinitialise and `mark` `units` (indices by group name).

        Their incoming weights and normalisation are redrawn, and their biases and outgoing weights are zeroed.
        For a dead unit that leaves the function unchanged, unless GroupNorm or LayerNorm lets the unit affect others.
        """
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
