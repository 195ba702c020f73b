"""What can be done to chosen units. Recycling is `ResetStep.recycle`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.neurons import Axis, Neurons, UnitGroup, permute
from fedalign.resets.step import ResetStep, Units, entries_of

SHORTEST_CYCLE = 3


def restore(step: ResetStep, units: Units) -> None:
    """Give every entry of the units its value from the start of the run."""
    step.mark(units)
    for name, mask in entries_of(step.neurons, units, step.state).items():
        step.state[name] = torch.where(mask, step.initial[name].to(step.state[name]), step.state[name])


def readers_biases(neurons: Neurons, group: UnitGroup, state: Mapping[str, Tensor]) -> dict[Axis, str]:
    """For each layer that reads the group, its bias. Empty unless all have one, and the units are ReLUs."""
    biases = {}
    for axis in group.with_role("outgoing"):
        names = [name for layer in neurons.layers if axis.tensor in layer.parameters for name in layer.parameters]
        found = [name for name in names if state[name].shape == state[axis.tensor].shape[:1]]
        if not found or axis.dim != 1 or axis.conv_groups > 1:
            return {}
        biases[axis] = found[0]
    return biases if group.can_die and len(group.post) == 1 else {}


def transfer_mean(step: ResetStep, units: Units) -> None:
    """Add to each reader's bias what the units gave it on average in this round (Dohare et al., Nature 632)."""
    for name, chosen in units.items():
        for axis, bias in readers_biases(step.neurons, step.neurons[name], step.state).items():
            weight = step.state[axis.tensor]
            means = torch.zeros(axis.size).to(weight)
            means[chosen] = step.activity(name).magnitude.to(weight)[chosen]
            outgoing = weight.narrow(1, axis.offset, axis.size * axis.block).reshape(len(weight), axis.size, -1)
            step.state[bias] = step.state[bias] + outgoing.sum(2) @ means


def add_noise(step: ResetStep, units: Units, deviation: float) -> None:
    """Add Gaussian noise to the units' incoming weights, biases and outgoing weights."""
    step.mark(units)
    for name, mask in entries_of(step.neurons, units, step.state, "incoming", "bias", "outgoing").items():
        tensor = step.state[name]
        noise = deviation * torch.randn(tensor.shape, generator=step.generator)
        step.state[name] = torch.where(mask, tensor + noise.to(tensor), tensor)


def interpolate(step: ResetStep, units: Units, weight: float, permutations: int) -> None:
    """θ ← (1−w)·θ + w·θ′, where θ′ is the same function with the units permuted among themselves.

    From "How Resetting Active Neurons can also improve Generalizability in Online Learning". With several
    permutations θ′ is their mean. Each is an odd cycle, because at w = ½ a swap makes twins and any even cycle
    loses rank.
    """
    cycles = {name: _odd_sets(step.neurons[name], chosen) for name, chosen in units.items() if len(chosen)}
    if skipped := [name for name, sets in cycles.items() if not sets]:
        step.details["skipped"] = skipped
    moved = {name: torch.cat(sets) for name, sets in cycles.items() if sets}
    step.mark(moved)
    masks = entries_of(step.neurons, moved, step.state)
    totals = {name: torch.zeros_like(step.state[name]) for name in masks}
    for _ in range(permutations):
        orders = {name: _cycle(step.neurons[name].size, cycles[name], step.generator) for name in moved}
        permuted = permute(step.state, step.neurons, orders)
        for name, total in totals.items():
            total += permuted[name]
    for name, mask in masks.items():
        tensor = step.state[name]
        step.state[name] = torch.where(mask, tensor.lerp(totals[name] / permutations, weight), tensor)


def _odd_sets(group: UnitGroup, chosen: Tensor) -> list[Tensor]:
    """The chosen units of each normalisation block, less the last in rank where their number is even."""
    blocks = chosen // (group.size // group.blocks)
    sets = (chosen[blocks == block] for block in blocks.unique())
    return [units if len(units) % 2 else units[:-1] for units in sets if len(units) >= SHORTEST_CYCLE]


def _cycle(size: int, sets: list[Tensor], generator: torch.Generator) -> Tensor:
    order = torch.arange(size)
    for units in sets:
        ring = units[torch.randperm(len(units), generator=generator)]
        order[ring] = ring.roll(1)
    return order
