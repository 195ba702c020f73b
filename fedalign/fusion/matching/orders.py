"""Orders of units: the best one that a group allows, and how they compose."""

import numpy as np
import torch
from torch import Tensor

from fedalign.neurons import Neurons, Permutations, UnitGroup

# Similarities are float32 products, so a smaller relative gain may be rounding, and following it may never end.
_ROUNDING = 2e-7


def unchanged(neurons: Neurons) -> Permutations:
    return {group.name: torch.arange(group.size) for group in neurons.free}


def followed_by(first: Permutations, second: Permutations) -> Permutations:
    """The permutations that do `first` and then `second`."""
    return first | {name: first[name][order] for name, order in second.items()}


def inverse(permutations: Permutations) -> Permutations:
    return {name: order.argsort() for name, order in permutations.items()}


def better_order(group: UnitGroup, similarity: Tensor) -> Tensor | None:
    """The allowed order with the largest Σᵢ similarity[i, order[i]], or None if the present one is as good."""
    scores = similarity.cpu().double().nan_to_num(0, 0, 0).numpy()
    # If no exchange beats the mean of its two units' own scores, no order can gain. Aligned models need no solver.
    halves = scores.diagonal() / 2
    if (scores <= halves + halves[:, None]).all():
        return None
    order = _assign(scores) if group.blocks == 1 else _assign_in_blocks(scores, group)
    moved = np.flatnonzero(order != np.arange(group.size))
    new, old = scores[moved, order[moved]], scores[moved, moved]
    return torch.from_numpy(order).long() if (new - old).sum() > _ROUNDING * np.abs(old).sum() else None


def _assign(scores: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # most of a second to import

    # Centring changes no assignment's rank, and the solver is several times quicker without the common part.
    centred = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True)
    return linear_sum_assignment(centred, maximize=True)[1]


def _assign_in_blocks(scores: np.ndarray, group: UnitGroup) -> np.ndarray:
    """Solve inside every pair of blocks that may meet, then between blocks on those totals, which is exact."""
    width = group.size // group.blocks
    tiles = scores.reshape(group.blocks, width, group.blocks, width).swapaxes(1, 2)
    sources = np.arange(group.blocks)
    if group.blocks_move:
        totals = [[tile[np.arange(width), _assign(tile)].sum() for tile in row] for row in tiles]
        sources = _assign(np.array(totals))
    return np.concatenate([source * width + _assign(tiles[at, source]) for at, source in enumerate(sources)])
