"""TIES (Yadav et al., arXiv 2306.01708)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedalign.errors import InputError
from fedalign.fusion.deltas import Tensors, check_density, merge_deltas
from fedalign.fusion.states import State
from fedalign.fusion.task_arithmetic import weighted_sum

DENSITY = 0.2


def ties(
    base: Tensors,
    states: Sequence[Tensors],
    weights: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
    density: float = DENSITY,
) -> State:
    """Trim each delta to its largest entries, elect each entry's sign by their sum, and average those that agree.

    `density` is the share of each tensor's entries that is kept. `base`, `states`, `weights` and `scale` are as in
    `merge_deltas`, but no weight may be negative.

    Examples:
        >>> states = [{"w": torch.tensor(w)} for w in ([4.0, 1.0], [2.0, 0.5], [-3.0, 2.0])]
        >>> ties({"w": torch.zeros(2)}, states, density=0.5)
        {'w': tensor([3., 0.])}
    """
    return merge_deltas(trimmed_agreeing_mean, base, states, weights, scale=scale, density=density)


def trimmed_agreeing_mean(deltas: Sequence[Tensor], weights: Sequence[float], density: float = DENSITY) -> Tensor:
    check_density(density)
    if density < 1 and (size := deltas[0].numel()):
        for delta in deltas:
            smallest_kept = delta.abs().flatten().topk(max(1, round(density * size)), sorted=False).values.min()
            delta.masked_fill_(delta.abs() < smallest_kept, 0)
    return agreeing_mean(deltas, weights)


def agreeing_mean(deltas: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    if min(weights) < 0:
        raise InputError("TIES takes a weighted mean, so no weight may be negative; use task arithmetic to subtract")
    elected = weighted_sum(deltas, weights).sign()
    total, votes = torch.zeros_like(elected), torch.zeros_like(elected)
    for delta, weight in zip(deltas, weights, strict=True):
        agrees = delta * elected > 0
        total.add_(delta * agrees, alpha=weight)
        votes.add_(agrees, alpha=weight)
    return total / votes.where(votes > 0, 1)
