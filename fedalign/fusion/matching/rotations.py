"""Weight matching past permutations: Procrustes rotations of a residual stream, and inside attention heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedalign.fusion.matching.heads import CIRCUITS, projection
from fedalign.fusion.matching.orders import followed_by, unchanged
from fedalign.fusion.matching.symmetries import (
    centred_basis,
    fixing_ones,
    map_inside_heads,
    rotate_stream,
    stream_rows,
)
from fedalign.fusion.matching.weights import WeightMatcher
from fedalign.fusion.states import State
from fedalign.neurons import Axis, Neurons, Permutations, UnitGroup, permute
from fedalign.neurons.permuting import outputs_of, same_outputs
from fedalign.seeding import torch_rng

MAX_SWEEPS = 30
_SETTLED = 1e-4


@dataclass(frozen=True)
class Freedom:
    """Which of a model's groups may do more than change places."""

    streams: tuple[UnitGroup, ...]
    heads: tuple[UnitGroup, ...]
    permuted: Neurons
    """Every group but `streams`."""
    notes: list[str]


def find_freedom(model: nn.Module, neurons: Neurons, reference: State, other: State, inputs: Tensor) -> Freedom:
    """Try a random rotation of each stream of `other`, and a random map in its heads; keep those that are harmless."""
    expected, generator, like = outputs_of(model, other, inputs), torch_rng(0, "rotation"), inputs.float()

    def orthogonal(*shape: int) -> Tensor:
        return torch.linalg.qr(torch.randn(*shape, shape[-1], generator=generator)).Q.to(like)

    def is_harmless(group: UnitGroup) -> bool:
        if group.kind == "stream":
            plain = group.size > 2 and all(axis.conv_groups == 1 and not axis.is_statistic for axis in group.axes)
            tried = plain and rotate_stream(other, group, fixing_ones(orthogonal(group.size - 1)), reference)
        else:
            tried = other
            for circuit in CIRCUITS:
                maps = orthogonal(group.size, projection(group, circuit[0], other).shape[1])
                tried = map_inside_heads(tried, group, circuit, 2 * maps)
        return bool(tried) and same_outputs(expected, outputs_of(model, tried or {}, inputs))

    candidates = [group for group in neurons.free if group.kind in ("stream", "heads")]
    free = [group for group in candidates if is_harmless(group)]
    notes = [
        f"{group.name} is only permuted, since a rotation changes the outputs"
        + "; the usual causes are post-norm blocks and an embedding that is tied to the head" * (group.kind == "stream")
        for group in candidates
        if group not in free
    ]
    notes += [] if candidates else ["the model has no residual stream or attention to rotate, so it is only permuted"]
    streams, heads = (tuple(group for group in free if group.kind == kind) for kind in ("stream", "heads"))
    permuted = replace(neurons, groups=tuple(group for group in neurons.groups if group not in streams))
    return Freedom(streams, heads, permuted, notes)


def match_rotations(freedom: Freedom, reference: State, other: State, seed: int) -> tuple[State, Permutations, int]:
    """`other` brought close to `reference`, the permutations among its changes, and the sweeps that it took.

    The streams are first turned to fit the tensors that nothing else moves, such as embeddings. Then permutations,
    the heads' insides and the streams take turns, each solved exactly with the others held.
    """
    moving = {axis.tensor for group in freedom.permuted.free for axis in group.axes}
    state, permutations, matcher = other, unchanged(freedom.permuted), WeightMatcher(freedom.permuted, reference)
    for group in freedom.streams:
        state = _turned(state, reference, group, [axis for axis in group.axes if axis.tensor not in moving])
    distance, sweeps = float("inf"), 0
    while sweeps < MAX_SWEEPS:
        sweeps += 1
        orders = matcher.match(state, seed).permutations
        state, permutations = permute(state, freedom.permuted, orders), followed_by(permutations, orders)
        for group in freedom.heads:
            for circuit in CIRCUITS:
                products = (projection(group, part, reference) @ projection(group, part, state).mT for part in circuit)
                state = map_inside_heads(state, group, circuit, _nearest_orthogonal(sum(products)))
        for group in freedom.streams:
            state = _turned(state, reference, group, list(group.axes))
        before, distance = distance, _distance(reference, state)
        if not distance < (1 - _SETTLED) * before:
            break
    return state, permutations, sweeps


def _turned(state: State, reference: State, group: UnitGroup, axes: list[Axis]) -> State:
    product = reference[group.axes[0].tensor].new_zeros(group.size, group.size)
    for axis in axes:
        if axis.role != "scale":
            product += stream_rows(reference, axis) @ stream_rows(state, axis).T
    basis = centred_basis(group.size, product)
    return rotate_stream(state, group, fixing_ones(_nearest_orthogonal(basis.T @ product @ basis)), reference)


def _nearest_orthogonal(products: Tensor | int) -> Tensor:
    """The orthogonal Q with the largest ⟨Q, product⟩ (Schönemann, 1966)."""
    matrices = torch.as_tensor(products)
    left, _, right = torch.linalg.svd(matrices.cpu().double())
    return (left @ right).to(matrices)


def _distance(first: State, second: State) -> float:
    moved = (name for name, tensor in first.items() if tensor.is_floating_point())
    return sum(float((first[name] - second[name]).nan_to_num(0, 0, 0).square().sum()) for name in moved)
