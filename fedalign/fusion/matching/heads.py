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
    """One projection as (heads, width, stream), with its bias as a last column. Shared keys or values are repeated."""
    axes = axes_of(group, part)
    rows = torch.cat([axis.read(state[axis.tensor]).unflatten(1, (axis.block, -1)) for axis in axes], dim=2)
    return rows.repeat_interleave(group.size // len(rows), dim=0)


def _maps_shape(group: UnitGroup, circuit: tuple[str, str]) -> tuple[int, int, int]:
    """A square map of the inside of `circuit` for each key and value head."""
    width = axes_of(group, circuit[0])[0].block
    return axes_of(group, "key")[0].size, width, width


def _allowed(group: UnitGroup, circuit: tuple[str, str], maps: Tensor) -> Tensor:
    """The nearest matrices to `maps` that commute with any rotary positions in `circuit`.

    Those multiply each rotary pair by a complex number, and mix the entries that do not turn freely.
    """
    if "query" not in circuit or not group._partners:
        return maps
    rows, partners = torch.arange(len(group._partners)), torch.tensor(group._partners)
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
        similarity += (_allowed(group, parts, first) * second).sum((2, 3)).cpu()
    return similarity
