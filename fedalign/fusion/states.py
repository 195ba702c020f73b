"""State dicts as points in weight space, held in memory or left on the disk."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedalign.errors import InputError

State = dict[str, Tensor]


def snapshot(model: nn.Module) -> State:
    """A copy of the model's state that later changes to the model leave alone."""
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


@contextmanager
def borrowed(model: nn.Module, states: Sequence[State]) -> Iterator[list[State]]:
    """Let the block load any weights into `model`, and then restore the model's own. Yields `states`.

    A state from `model.state_dict()` shares the model's memory, so such tensors are copied first.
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


class StoredState(Mapping[str, Tensor]):
    """The tensors of a safetensors file, each read when it is asked for. `dict(state)` reads them all.

    Args:
        path: The file, which is never changed.
        device: Where a tensor is put once it is read.
    """

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        self._path, self._device = Path(path).expanduser().absolute(), device
        try:
            with safe_open(self._path, "pt") as file:
                self._held: dict[str, Tensor | None] = dict.fromkeys(file.keys())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read as a safetensors file: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        if (held := self._held[name]) is not None:
            return held
        # Opened for each tensor, since what was read through an open file would stay in the process's memory.
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name).to(self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __or__(self, tensors: Mapping[str, Tensor]) -> "StoredState":
        """As for a dict: this state with `tensors` in place of its own."""
        changed = copy.copy(self)
        changed._held = self._held | dict(tensors)
        return changed
