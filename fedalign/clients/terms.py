"""Terms of the local objective beyond the loss. Each adds its own gradient, so they combine freely."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.messages import State


class Term:
    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        raise NotImplementedError

    def end_phase(self, steps: int, free: Mapping[str, Tensor]) -> None:
        """`steps` steps have passed under one mask, which left `free` to train."""


class Pull(Term):
    """(strength / 2)·‖θ − centre‖²: FedProx, FedDyn's quadratic part and L2 Init (Kumar et al., arXiv 2308.11958)."""

    def __init__(self, strength: float, centre: State) -> None:
        self._strength, self._centre = strength, centre

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        if name in self._centre:
            gradient.add_(weight - self._centre[name], alpha=self._strength)


class L2(Term):
    """λ·‖θ‖²."""

    def __init__(self, strength: float, names: list[str]) -> None:
        self._strength, self._names = strength, set(names)

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        if name in self._names:
            gradient.add_(weight, alpha=2 * self._strength)


class Wasserstein(Term):
    """λ·‖sort(θ) − sort(θ⁰)‖² for each tensor (Lewandowski et al., arXiv 2312.00246)."""

    def __init__(self, strength: float, initial: State) -> None:
        self._strength = strength
        self._sorted = {name: tensor.flatten()[_ascending(tensor.flatten())] for name, tensor in initial.items()}

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        if name in self._sorted:
            values = weight.flatten()
            targets = torch.empty_like(values).scatter_(0, _ascending(values), self._sorted[name])
            gradient.add_((values - targets).view(weight.shape), alpha=2 * self._strength)


def _ascending(values: Tensor) -> Tensor:
    """A stable argsort."""
    if values.device.type != "cpu" or values.dtype != torch.float32:
        return values.argsort(stable=True)
    # NumPy's vectorised sort is several times faster than any argsort, so the index rides in the key's low half.
    bits = values.detach().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) | torch.arange(len(values))
    keys.numpy().sort()
    return keys & 0xFFFFFFFF


class Linear(Term):
    """⟨slope, θ⟩: FedDyn's −⟨hᵢ, θ⟩."""

    def __init__(self, slope: State) -> None:
        self._slope = slope

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        gradient.add_(self._slope[name])


class ControlVariate(Term):
    """SCAFFOLD's correction c − cᵢ (Karimireddy et al., arXiv 1910.06378). It must come before any other term.

    The new cᵢ is each entry's mean raw gradient over the steps in which it trained.
    The paper's cheaper formula, from the weights' change, is wrong under momentum or a mask.
    """

    def __init__(self, server: State, own: State) -> None:
        self._own = own
        self._shift = {name: server[name] - variate for name, variate in own.items()}
        self._phase, self._sum, self._steps = (
            {name: torch.zeros_like(variate) for name, variate in own.items()} for _ in range(3)
        )

    def add_gradient(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        self._phase[name].add_(gradient)
        gradient.add_(self._shift[name])

    def end_phase(self, steps: int, free: Mapping[str, Tensor]) -> None:
        for name, phase in self._phase.items():
            self._sum[name] += phase * free.get(name, 1)
            self._steps[name] += steps * free.get(name, 1)
            phase.zero_()

    def variate(self) -> State:
        return {
            name: torch.where(steps > 0, self._sum[name] / steps, self._own[name])
            for name, steps in self._steps.items()
        }
