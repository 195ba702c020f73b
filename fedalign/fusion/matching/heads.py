"""Compare attention heads by what they compute (Theus et al., arXiv 2506.22712)."""

import torch
from torch import Tensor

from fedalign.fusion.states import State
from fedalign.neurons import Axis, UnitGroup

CIRCUITS = (("query", "key"), ("value", "output"))
"""The pairs of projections that meet inside a head."""


def axes_of(group: UnitGroup, part: str) -> list[Axis]:
    """The weight and bias of one projection of the heads in `group`."""
    return [axis for axis in group.axes if (axis.part or "output") == part]


def projection(group: UnitGroup, part: str, state: State) -> Tensor:
    """One projection as (heads, width, stream), with its bias as a last column."""
    axes = axes_of(group, part)
    return torch.cat([axis.read(state[axis.tensor]).unflatten(1, (axis.block, -1)) for axis in axes], dim=2)


def head_similarity(group: UnitGroup, reference: State, other: State) -> Tensor:
    """For each pair of heads, the inner products of their WqᵀWk and of their WoWv.

    No change of basis inside a head affects those.
    """
    similarity = torch.zeros(group.size, group.size, dtype=torch.float64)
    for parts in CIRCUITS:
        # ⟨AᵀB, CᵀD⟩ = ⟨ACᵀ, BDᵀ⟩, so the products of the stream's size are never formed.
        first, second = (
            torch.einsum("iac,jbc->ijab", projection(group, part, reference), projection(group, part, other))
            for part in parts
        )
        similarity += (first * second).sum((2, 3)).cpu()
    return similarity
