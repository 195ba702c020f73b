"""Reorder units without changing the function, and check that it held."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.errors import InputError, RunError
from fedalign.neurons.groups import Neurons, Permutations, State, UnitGroup
from fedalign.neurons.watching import in_mode


def permute(state: Mapping[str, Tensor], neurons: Neurons, permutations: Mapping[str, Tensor]) -> State:
    """Return a state with its hidden units reordered, which computes the same function.

    Args:
        state: It is not changed, and the result shares the tensors that did not move. It may lack some tensors, as
            a dict of gradients does.
        neurons: The model's groups, from `trace`.
        permutations: An order for each group to move, by name: new unit i is old unit `order[i]`.

    Examples:
        >>> from fedalign.neurons import trace
        >>> neurons = trace(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.ones(2, 4))
        >>> permute({"0.bias": torch.tensor([10.0, 11.0, 12.0])}, neurons, {"0": torch.tensor([2, 0, 1])})
        {'0.bias': tensor([12., 10., 11.])}
    """
    result = dict(state)
    for name, order in permutations.items():
        group = neurons[name]
        if torch.equal(order.cpu(), torch.arange(group.size)):
            continue
        _check_order(group, order.cpu())
        for axis in group.axes:
            if axis.tensor not in state:
                continue
            if result[axis.tensor] is state[axis.tensor]:
                result[axis.tensor] = state[axis.tensor].clone()
            tensor, sharing = result[axis.tensor], group.size // axis.size
            axis.write(tensor, axis.read(tensor)[(order[::sharing] // sharing).to(tensor.device)])
    return result


def random_permutations(neurons: Neurons, generator: torch.Generator) -> Permutations:
    """Draw a permutation for each free group of `neurons` from `generator`, uniformly among those that it allows."""
    permutations = {}
    for group in neurons.free:
        width = group.size // group.blocks
        blocks = torch.randperm(group.blocks, generator=generator) if group.blocks_move else torch.arange(group.blocks)
        permutations[group.name] = torch.cat([at * width + torch.randperm(width, generator=generator) for at in blocks])
    return permutations


def check_unchanged(
    model: nn.Module, state: Mapping[str, Tensor], permuted: Mapping[str, Tensor], inputs: Tensor
) -> None:
    """Raise RunError unless `state` and `permuted` give the same outputs on `inputs`, up to rounding.

    `model` gives the architecture, and is not changed.
    """
    if not same_outputs(outputs_of(model, state, inputs), outputs_of(model, permuted, inputs)):
        raise RunError(f"aligning the units of {type(model).__name__} changed its outputs, so the result is unsafe")


def outputs_of(model: nn.Module, state: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """All that `model` returns in evaluation mode with the weights in `state`, as one vector."""
    device = next(model.parameters(), inputs).device
    with torch.no_grad(), in_mode(model, training=False), torch.random.fork_rng([]):
        outputs = call_with(model, state, inputs.to(device, copy=True))
    return torch.cat([tensor.flatten() for tensor in tensors_in(outputs)])


def call_with(model: nn.Module, state: Mapping[str, Tensor], inputs: Tensor) -> Any:
    """`model(inputs)` with the tensors of `state` in place of its own. A tied weight needs only its first name."""
    first: dict[int, str] = {}
    own = {}
    # One name for each slot: a module that is registered twice would be swapped twice and restored wrongly.
    for prefix, module in model.named_modules():
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False):
                if (given := state.get(name, state.get(first.setdefault(id(tensor), name)))) is not None:
                    own[name] = given.to(tensor)
    return torch.func.functional_call(model, own, (inputs,), tie_weights=False)


def same_outputs(before: Tensor, after: Tensor) -> bool:
    """Whether two outputs of a model are equal up to rounding."""
    # Sums in another order round differently, and convolutions on a GPU default to 10 bits of mantissa.
    exact = before.device.type == "cpu" and before.element_size() >= 4
    scale = float(before.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(before, after, rtol=0, atol=(1e-3 if exact else 3e-2) * scale + 1e-7, equal_nan=True)


def tensors_in(value: object) -> list[Tensor]:
    """Every tensor in `value`, through nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def _check_order(group: UnitGroup, order: Tensor) -> None:
    if group.held:
        raise InputError(f"the units of {group.name} cannot be permuted: {group.held}")
    if not torch.equal(order.sort().values, torch.arange(group.size)):
        raise InputError(f"the order for {group.name} is not a permutation of its {group.size} units")
    sources = order.reshape(group.blocks, -1) // (group.size // group.blocks)
    allowed = sources[:, :1] if group.blocks_move else torch.arange(group.blocks)[:, None]
    if (sources != allowed).any():
        raise InputError(f"the order for {group.name} moves units out of their {group.blocks} blocks")
