"""State dicts as points in weight space."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.fusion.stored import StoredState

State = dict[str, Tensor]


def snapshot(model: nn.Module) -> State:
    """A copy of the model's state that later changes to the model leave alone."""
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


@contextmanager
def borrowed(model: nn.Module, states: Sequence[State]) -> Iterator[list[State]]:
    """Use the model to try weights in, then give it its own back. Yields `states`, made safe from that use.

    A state from `model.state_dict()` is the model's own memory, so such tensors are copied.
    A state on the disk stays there.
    """
    check_alike([model.state_dict(), *states])
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}

    def safe(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.untyped_storage().data_ptr() in own else tensor.detach()

    before = snapshot(model)
    try:
        yield [
            state if isinstance(state, StoredState) else {name: safe(tensor) for name, tensor in state.items()}
            for state in states
        ]
    finally:
        model.load_state_dict(before)


def normalised(weights: Sequence[float] | None, count: int) -> list[float]:
    """`weights` scaled to sum to one; equal ones if there are none."""
    weights = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(weights) != count:
        raise InputError(f"{count} models need {count} weights, not {len(weights)}")
    total = sum(weights)
    if not 0 < total < math.inf or min(weights) < 0:
        raise InputError(f"weights must be finite, not negative and not all zero, but are {weights}")
    return [weight / total for weight in weights]


def check_alike(states: Sequence[Mapping[str, Tensor]]) -> None:
    """Refuse states of different architectures, which could otherwise broadcast against each other."""
    if not states:
        raise InputError("at least one model is needed")
    first = states[0]
    for state in states[1:]:
        if odd := first.keys() ^ state.keys():
            raise InputError(f"tensor {min(odd)!r} is in one model and not in another")
        for name, tensor in first.items():
            if tensor.shape != state[name].shape:
                shapes = f"{tuple(tensor.shape)} in one model and {tuple(state[name].shape)} in another"
                raise InputError(f"tensor {name!r} has shape {shapes}")


def combine(states: Sequence[State], coefficients: Sequence[float]) -> State:
    """Σ cᵢ·stateᵢ, for coefficients of any sign that sum to one.

    It is taken as offsets from the state with the largest coefficient. So an end of a path is that model bit for
    bit, and so is an entry on which all agree, even an infinite one. Integer and boolean tensors are that state's.
    """
    check_alike(states)
    heaviest = max(range(len(states)), key=lambda index: coefficients[index])
    others = [index for index in range(len(states)) if index != heaviest and coefficients[index] != 0]
    combined = {}
    for name, base in states[heaviest].items():
        base = base.detach()
        total = base.clone()
        if base.is_floating_point() or base.is_complex():
            for index in others:
                other = states[index][name].detach().to(base)
                total.add_(torch.where(other == base, 0, other - base), alpha=coefficients[index])
        combined[name] = total
    return combined


def interpolate(start: State, end: State, alpha: float) -> State:
    """The state (1 − `alpha`)·`start` + `alpha`·`end`."""
    return combine([start, end], [1 - alpha, alpha])


def average(states: Sequence[State], weights: Sequence[float] | None = None) -> State:
    """The weighted mean Σ λᵢ·stateᵢ of `states`, a model soup (Wortsman et al., arXiv 2203.05482).

    λ is `weights` scaled to sum to one, equal by default. Integer and boolean tensors come from the heaviest state.

    Examples:
        >>> average([{"w": torch.tensor([0.0])}, {"w": torch.tensor([4.0])}], weights=[3, 1])
        {'w': tensor([1.])}
    """
    check_alike(states)
    return combine(states, normalised(weights, len(states)))
