"""Changes of a transformer's weights that leave its function alone (Theus et al., arXiv 2506.22712).

All of them are differentiable, and none changes the state that it is given.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedalign.fusion.matching.heads import axes_of
from fedalign.fusion.states import State
from fedalign.neurons import Axis, UnitGroup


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


def _scale_ungated(state: State, group: UnitGroup, factors: Tensor) -> State:
    """Multiply the linear factor of each gated unit, such as SwiGLU's `up`, and undo that in what reads the unit."""
    result = dict(state)
    for axis in _linear_axes(group):
        _edit(result, axis, (1 / factors if axis.role == "outgoing" else factors)[:, None].mul)
    return result


def _linear_axes(group: UnitGroup) -> list[Axis]:
    return [axis for axis in group.axes if axis.role == "outgoing" or axis.tensor in group._ungated]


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
