"""Task arithmetic (Ilharco et al., arXiv 2212.04089)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedalign.fusion.deltas import Tensors, merge_deltas
from fedalign.fusion.states import State


def task_arithmetic(
    base: Tensors, states: Sequence[Tensors], weights: Sequence[float] | None = None, *, scale: float = 1.0
) -> State:
    """Add the fine-tunes' deltas τᵢ to their base: θ₀ + `scale` · Σwᵢτᵢ. A negative weight takes a delta away.

    `base`, `states`, `weights` and `scale` are as in `merge_deltas`.

    Examples:
        >>> task_arithmetic({"w": torch.tensor(1.0)}, [{"w": torch.tensor(3.0)}, {"w": torch.tensor(5.0)}], scale=0.5)
        {'w': tensor(4.)}
    """
    return merge_deltas(weighted_sum, base, states, weights, scale=scale)


def weighted_sum(deltas: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = torch.zeros_like(deltas[0])
    for delta, weight in zip(deltas, weights, strict=True):
        total.add_(delta, alpha=weight)
    return total
