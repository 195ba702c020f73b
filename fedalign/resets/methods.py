"""The resets that a config can name, and what they do to the units that they choose."""

import inspect
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedalign.config.plasticity import CbpSettings, RedoSettings, ShrinkPerturbSettings, SnrSettings, UnitResetSettings
from fedalign.errors import InputError, RunError, explain
from fedalign.neurons import Axis, Neurons, UnitGroup, permute
from fedalign.resets.selectors import Dormant, Mature, PastThreshold, Ranked, Selector, Silent, forget
from fedalign.resets.step import ResetStep, Units, entries_of
from fedalign.util.imports import load_object

SHORTEST_CYCLE = 3


class Method:
    """A reset, as `Resets` runs it."""

    uses_activations = False
    observes_every_round = False
    whole_units = 0
    """The number of units that are reset each time, with no selector."""
    retains = 0.0
    """The share of a changed entry's old value that remains."""

    def observe(self, step: ResetStep) -> None:
        """Take in a round's activations, before any reset of that round. The state must not be changed."""

    def act(self, step: ResetStep) -> None:
        raise NotImplementedError

    def forget(self, memory: dict[str, Tensor], group: str, units: Tensor) -> None:
        """Clear what is remembered of `units`, which this method or another has reset."""


class UnitReset(Method):
    """A selector and an action, in every group that can be reset."""

    def __init__(
        self,
        name: str,
        settings: UnitResetSettings,
        neurons: Neurons,
        trainable: set[str],
        client_fraction: float,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._settings = settings
        self._groups = _resettable(name, neurons, trainable)
        self._selector = _selector(settings, client_fraction)
        self.observes_every_round = self._selector.remembers
        self.uses_activations = self._selector.remembers or settings.select != "random"
        if isinstance(self._selector, Silent | PastThreshold):
            lively = [group for group in self._groups if not group.can_die]
            self._check_reach(name, lively, "only ReLU units fall silent")
        self._transfers = isinstance(settings, CbpSettings) and settings.transfer_mean
        if self._transfers and state:
            unfit = [group for group in self._groups if not readers_biases(neurons, group, state)]
            self._check_reach("cbp's transfer_mean", unfit, "it needs ReLU units that only layers with a bias read")
        if isinstance(self._selector, Ranked | Mature):
            fewest = SHORTEST_CYCLE if settings.action == "interpolate" else 1
            small = [
                group for group in self._groups if min(self._selector.count(group), group.size // group.blocks) < fewest
            ]
            reason = f"reset.{name}.fraction = {settings.fraction} gives fewer than {fewest} units that can be changed"
            self._check_reach(name, small, reason)

    def _check_reach(self, name: str, missed: Sequence[UnitGroup], reason: str) -> None:
        """Refuse a reset that would miss every group, and name the groups that it misses otherwise."""
        layers = ", ".join(group.name for group in missed)
        if len(missed) == len(self._groups):
            raise InputError(f"reset {name} would do nothing in any layer ({layers}): {reason}")
        if missed:
            warnings.warn(f"reset {name} will do nothing in {layers}: {reason}", stacklevel=1)

    def observe(self, step: ResetStep) -> None:
        for group in self._groups:
            self._selector.observe(step, group)

    def act(self, step: ResetStep) -> None:
        settings = self._settings
        units = {group.name: self._selector.choose(step, group) for group in self._groups}
        if self._transfers:
            transfer_mean(step, units)
        if settings.action == "recycle":
            step.recycle(units)
        elif settings.action == "restore":
            restore(step, units)
        elif settings.action == "noise":
            add_noise(step, units, settings.noise)
        else:
            interpolate(step, units, settings.weight, settings.permutations)

    def forget(self, memory: dict[str, Tensor], group: str, units: Tensor) -> None:
        forget(memory, group, units)


class ShrinkPerturb(Method):
    """θ ← p·θ + σ·(a fresh initialisation), for every parameter (Ash and Adams, arXiv 1910.08475)."""

    def __init__(self, settings: ShrinkPerturbSettings, trace: Callable[[], Neurons], trainable: set[str]) -> None:
        self._settings, self._trainable, self.retains = settings, trainable, settings.shrink
        with suppress(InputError):  # The trace only counts the units, so a model that cannot be traced works too.
            self.whole_units = sum(group.size for group in trace().groups)

    def act(self, step: ResetStep) -> None:
        for name in self._trainable:
            step.state[name] = self._settings.shrink * step.state[name] + self._settings.perturb * step.fresh[name]


class HeadReset(Method):
    """Redraw the last linear or convolution layer of the forward pass."""

    def __init__(self, neurons: Neurons, trainable: set[str], state: Mapping[str, Tensor]) -> None:
        self._parameters = [name for layer in neurons.layers[-1:] for name in layer.parameters if name in trainable]
        if not self._parameters:
            raise InputError("reset head: the model has no last linear or convolution layer that trains")
        self.whole_units = len(state[self._parameters[-1]])

    def act(self, step: ResetStep) -> None:
        step.state.update({name: step.fresh[name] for name in self._parameters})


class UserReset(Method):
    """A user's function, called as `function(step, **reset.args)`."""

    uses_activations = True

    def __init__(self, path: str, args: Mapping[str, Any]) -> None:
        self._path, self._args = path, args
        self._function = load_object(path, "reset.name")
        try:
            if inspect.isclass(self._function):
                raise TypeError("it is a class, not a function")
            inspect.signature(self._function).bind(None, **args)
        except (TypeError, ValueError) as error:
            raise InputError(f"reset.name: {path} cannot be called with a step and reset.args: {error}") from None

    def act(self, step: ResetStep) -> None:
        forms = {name: (tensor.shape, tensor.dtype) for name, tensor in step.state.items()}
        try:
            if self._function(step, **self._args) is not None:
                raise TypeError("it returned a value, which would be lost; a reset edits step.state")
            if forms != {name: (tensor.shape, tensor.dtype) for name, tensor in step.state.items()}:
                raise TypeError("it changed the names, shapes or types of the tensors in step.state")
            if not all(isinstance(value, Tensor) for value in step.memory.values()):
                raise TypeError("step.memory may hold only tensors")
            json.dumps(step.details)
        except Exception as error:
            raise RunError(f"reset {self._path} failed in round {step.round}: {explain(error)}") from error


def _selector(settings: UnitResetSettings, client_fraction: float) -> Selector:
    if isinstance(settings, CbpSettings):
        return Mature(settings)
    if isinstance(settings, SnrSettings) and settings.select == "silent":
        kind = PastThreshold if settings.threshold_percentile else Silent
        return kind(settings, settings.min_rounds or math.ceil(1 / client_fraction - 1e-9))
    if isinstance(settings, RedoSettings) and settings.select == "dormant":
        return Dormant(settings)
    return Ranked(settings)


def _resettable(name: str, neurons: Neurons, trainable: set[str]) -> list[UnitGroup]:
    hidden = [group for group in neurons.groups if group.has_neurons]
    reasons = {group.name: group.held for group in hidden if group.held}
    for group in (group for group in hidden if not group.held):
        if not group.post:
            reasons[group.name] = "their activations cannot be seen"
        elif not any(axis.tensor in trainable for axis in group.with_role("incoming")):
            reasons[group.name] = "their weights do not train"
    groups = [group for group in hidden if group.name not in reasons]
    said = "; ".join(f"{group}: {reason}" for group, reason in reasons.items())
    if not groups:
        causes = f" ({said})" if said else ""
        raise InputError(f"reset {name}: the model has no hidden units that can be reset{causes}")
    if reasons:
        warnings.warn(f"reset {name} leaves some units alone ({said})", stacklevel=1)
    return groups


def restore(step: ResetStep, units: Units) -> None:
    """Give every entry of the units its value from the start of the run."""
    step.mark(units)
    for name, mask in entries_of(step.neurons, units, step.state).items():
        step.state[name] = torch.where(mask, step.initial[name].to(step.state[name]), step.state[name])


def readers_biases(neurons: Neurons, group: UnitGroup, state: Mapping[str, Tensor]) -> dict[Axis, str]:
    """The bias of each layer that reads the group. Empty unless every reader has a bias and the units are ReLUs."""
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
