"""`fedalign.clients.terms`: the local methods, called for one tensor at a time."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fedalign import methods
from fedalign.messages import State


class Term:
    _method: methods.LocalMethod
    _client: Any

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        step: Any = SimpleNamespace(gradients={name: gradient}, weights={name: weight}, context=self._client.context)
        self._method.gradients(step)

    def end_phase(self, steps: int, free: Mapping[str, Tensor]) -> None:
        if hasattr(self, "_method"):
            self._client.free = free
            self._method.end_phase(self._client, steps)

    def _begin(self, method: methods.LocalMethod, weights: State, **client: State) -> None:
        self._method, self._client = method, SimpleNamespace(weights=weights, initial_weights=weights, **client)
        self._client.context = method.begin(self._client)


class Pull(Term):
    def __init__(self, strength: float, centre: State) -> None:
        self._begin(methods.L2Init(strength / 2), centre)


class L2(Term):
    def __init__(self, strength: float, names: list[str]) -> None:
        self._begin(methods.L2(strength), dict.fromkeys(names, Tensor()))


class Wasserstein(Term):
    def __init__(self, strength: float, initial: State) -> None:
        self._begin(methods.Wasserstein(strength), initial)


class Linear(Term):
    def __init__(self, slope: State) -> None:
        self._slope = slope

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        gradient.add_(self._slope[name])


class ControlVariate(Term):
    def __init__(self, server: State, own: State) -> None:
        self._begin(methods.Scaffold(), own, received=server, state=own)

    def variate(self) -> State:
        return methods.Scaffold().end(self._client).send or {}
