"""The resets that a config can name."""

import inspect
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from fedalign.config.plasticity import CbpSettings, RedoSettings, ShrinkPerturbSettings, SnrSettings, UnitResetSettings
from fedalign.errors import InputError, RunError, explain
from fedalign.neurons import Neurons, UnitGroup
from fedalign.resets import actions
from fedalign.resets.selectors import Dormant, Mature, Ranked, Selector, Silent, _PastThreshold, forget
from fedalign.resets.step import ResetStep
from fedalign.util.imports import load_object


class Method:
    uses_activations = False
    observes_every_round = False
    whole_units = 0
    """Units that it resets each time without choosing them."""
    retains = 0.0
    """How much of an entry's old value it leaves in one that it changes."""

    def observe(self, step: ResetStep) -> None:
        """Take in a round's activations, before any reset of that round. The state must not be changed."""

    def act(self, step: ResetStep) -> None:
        raise NotImplementedError

    def forget(self, memory: dict[str, Tensor], group: str, units: Tensor) -> None:
        """These units were reset, by this method or another."""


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
        if isinstance(self._selector, Silent | _PastThreshold):
            lively = [group for group in self._groups if not group.can_die]
            _warn_inert(name, lively, "only ReLU units fall silent")
        self._transfers = isinstance(settings, CbpSettings) and settings.transfer_mean
        if self._transfers and state:
            unfit = [group for group in self._groups if not actions.readers_biases(neurons, group, state)]
            _warn_inert("cbp's transfer_mean", unfit, "it needs ReLU units that only layers with a bias read")
        if isinstance(self._selector, Ranked):
            fewest = actions.SHORTEST_CYCLE if settings.action == "interpolate" else 1
            small = [
                group for group in self._groups if min(self._selector.count(group), group.size // group.blocks) < fewest
            ]
            reason = f"reset.{name}.fraction = {settings.fraction} gives fewer than {fewest} units that can be changed"
            _warn_inert(name, small, reason)

    def observe(self, step: ResetStep) -> None:
        for group in self._groups:
            self._selector.observe(step, group)

    def act(self, step: ResetStep) -> None:
        settings = self._settings
        units = {group.name: self._selector.choose(step, group) for group in self._groups}
        if self._transfers:
            actions.transfer_mean(step, units)
        if settings.action == "recycle":
            step.recycle(units)
        elif settings.action == "restore":
            actions.restore(step, units)
        elif settings.action == "noise":
            actions.add_noise(step, units, settings.noise)
        else:
            actions.interpolate(step, units, settings.weight, settings.permutations)

    def forget(self, memory: dict[str, Tensor], group: str, units: Tensor) -> None:
        forget(memory, group, units)


class ShrinkPerturb(Method):
    """θ ← p·θ + σ·(a fresh initialisation), for every parameter (Ash and Adams, arXiv 1910.08475)."""

    def __init__(self, settings: ShrinkPerturbSettings, trace: Callable[[], Neurons], trainable: set[str]) -> None:
        self._settings, self._trainable, self.retains = settings, trainable, settings.shrink
        if (settings.shrink, settings.perturb) == (1, 0):
            warnings.warn("reset shrink-perturb does nothing with shrink = 1 and perturb = 0", stacklevel=1)
        with suppress(InputError):  # It needs no units but to count them, so it works on any model.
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
        kind = _PastThreshold if settings.threshold_percentile else Silent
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
        raise InputError(f"reset {name}: the model has no hidden units that can be reset" + (said and f" ({said})"))
    if reasons:
        warnings.warn(f"reset {name} leaves some units alone ({said})", stacklevel=1)
    return groups


def _warn_inert(name: str, groups: Sequence[UnitGroup], reason: str) -> None:
    if groups:
        layers = ", ".join(group.name for group in groups)
        warnings.warn(f"reset {name} will do nothing in {layers}: {reason}", stacklevel=1)
