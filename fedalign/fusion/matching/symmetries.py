"""Changes of a transformer's weights that leave its function alone (Theus et al., arXiv 2506.22712).

All of them are differentiable, and none changes the state that it is given. Attention heads are compared by what no
such change affects.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedalign.fusion.states import State
from fedalign.neurons import Axis, UnitGroup

CIRCUITS = (("query", "key"), ("value", "output"))
"""The pairs of projections that meet inside a head."""


def mix_units(state: State, group: UnitGroup, matrix: Tensor) -> State:
    """New unit i is Σⱼ matrix[i, j] · unit j. Only a permutation keeps the function."""
    result = dict(state)
    for axis in group.axes:
        _edit(result, axis, matrix.matmul)
    return result


def rotate_stream(state: State, group: UnitGroup, rotation: Tensor, gains: State) -> State:
    """Turn a pre-norm residual stream by `rotation`, and give its norms the weights in `gains`.

    But for its gain, RMSNorm commutes with any rotation, and LayerNorm with one that fixes the all-ones vector. So the
    old gain is folded into what reads the norm, and the new one is divided out again.
    """
    result = dict(state)
    for axis in group.axes:
        if axis.role == "scale":
            result[axis.tensor] = gains[axis.tensor]
        elif axis.gain is None:
            _edit(result, axis, rotation.matmul)
        else:
            old, new = _factor(axis, state), _factor(axis, gains)
            _edit(result, axis, (rotation * old.T / new).matmul)
    return result


def stream_rows(state: State, axis: Axis) -> Tensor:
    """The entries of `axis` with any gain folded in, which `rotate_stream` simply rotates."""
    rows = axis.read(state[axis.tensor])
    return rows if axis.gain is None else rows * _factor(axis, state)


def map_inside_heads(state: State, group: UnitGroup, circuit: tuple[str, str], maps: Tensor) -> State:
    """Apply each invertible matrix in `maps` to one projection of `circuit`, and undo it in the other.

    There is a matrix for each key and value head, which the query heads that read it share.
    """
    result = dict(state)
    for part, matrices in zip(circuit, (maps, torch.linalg.inv(maps).mT), strict=True):
        for axis in axes_of(group, part):
            each = matrices.repeat_interleave(axis.size // len(matrices), dim=0)
            _edit(result, axis, lambda rows, by=each: (by @ rows.unflatten(1, (by.shape[1], -1))).flatten(1))
    return result


def scale_ungated(state: State, group: UnitGroup, factors: Tensor) -> State:
    """Multiply the linear factor of each gated unit, such as SwiGLU's `up`, and undo that in what reads the unit."""
    result = dict(state)
    for axis in linear_axes(group):
        _edit(result, axis, (1 / factors if axis.role == "outgoing" else factors)[:, None].mul)
    return result


def linear_axes(group: UnitGroup) -> list[Axis]:
    return [axis for axis in group.axes if axis.role == "outgoing" or axis.tensor in group.ungated]


def centred_basis(size: int, like: Tensor) -> Tensor:
    """Orthonormal columns that span the vectors whose entries sum to zero."""
    return torch.linalg.qr(torch.ones(size, 1, dtype=torch.float64), mode="complete").Q[:, 1:].to(like)


def fixing_ones(inner: Tensor) -> Tensor:
    """The rotation that is `inner` in `centred_basis`, and leaves the all-ones vector in place."""
    basis = centred_basis(len(inner) + 1, inner)
    return basis @ inner @ basis.T + 1 / len(basis)


def _factor(axis: Axis, state: State) -> Tensor:
    gain = state[str(axis.gain)].reshape(-1, 1)
    return gain if axis.role == "outgoing" else 1 / gain


def _edit(state: State, axis: Axis, change: Callable[..., Tensor]) -> None:
    rows = change(axis.read(state[axis.tensor]))
    state[axis.tensor] = state[axis.tensor].clone()
    axis.write(state[axis.tensor], rows)


def axes_of(group: UnitGroup, part: str) -> list[Axis]:
    """The weight and bias of one projection of the heads in `group`."""
    return [axis for axis in group.axes if (axis.part or "output") == part]


def projection(group: UnitGroup, part: str, state: State) -> Tensor:
    """One projection as (heads, width, stream), with its bias as a last column. Shared keys or values are repeated."""
    axes = axes_of(group, part)
    rows = torch.cat([axis.read(state[axis.tensor]).unflatten(1, (axis.block, -1)) for axis in axes], dim=2)
    return rows.repeat_interleave(group.size // len(rows), dim=0)


def maps_shape(group: UnitGroup, circuit: tuple[str, str]) -> tuple[int, int, int]:
    """A square map of the inside of `circuit` for each key and value head."""
    width = axes_of(group, circuit[0])[0].block
    return axes_of(group, "key")[0].size, width, width


def nearest_allowed(group: UnitGroup, circuit: tuple[str, str], maps: Tensor) -> Tensor:
    """The nearest matrices to `maps` that commute with any rotary positions in `circuit`.

    Those multiply each rotary pair by a complex number, and mix the entries that do not turn freely.
    """
    if "query" not in circuit or not group.partners:
        return maps
    rows, partners = torch.arange(len(group.partners)), torch.tensor(group.partners)
    signs, same_pair = (partners - rows).sign(), (rows == rows[:, None]) | (rows == partners[:, None])
    mirrored = maps[..., partners, :][..., partners] * torch.outer(signs, signs).to(maps)
    is_still = torch.outer(signs == 0, signs == 0)
    return torch.where(is_still.to(maps.device), maps, (maps + mirrored) / 2 * same_pair.to(maps))


def head_similarity(group: UnitGroup, reference: State, other: State) -> Tensor:
    """For each pair of heads, the inner products of their WqᵀWk and of their WoWv.

    No change of basis inside a head affects those. Under rotary positions, each pair has a complex WqᵀWk of its own.
    """
    similarity = torch.zeros(group.size, group.size, dtype=torch.float64)
    for parts in CIRCUITS:
        # ⟨AᵀB, CᵀD⟩ = ⟨ACᵀ, BDᵀ⟩, so the products of the stream's size are never formed.
        first, second = (
            torch.einsum("iac,jbc->ijab", projection(group, part, reference), projection(group, part, other))
            for part in parts
        )
        similarity += (nearest_allowed(group, parts, first) * second).sum((2, 3)).cpu()
    return similarity
