"""The effective rank of a matrix (Lewandowski et al., arXiv 2312.00246)."""

from typing import NamedTuple

import torch
from torch import Tensor

RANK_THRESHOLD = 0.99


class Rank(NamedTuple):
    rank: int
    most: int


def effective_rank(singular_values: Tensor) -> int:
    """The fewest singular values that hold 99% of their sum."""
    totals = singular_values.double().sort(descending=True).values.cumsum(0)
    return int((totals < RANK_THRESHOLD * totals[-1]).sum()) + 1 if totals[-1] > 0 else 0


def rank_of(matrix: Tensor, *, symmetric: bool = False) -> Rank | None:
    """None if the matrix is not finite."""
    if not matrix.isfinite().all():
        return None
    matrix = matrix.cpu().float()
    values = torch.linalg.eigvalsh(matrix).abs() if symmetric else torch.linalg.svdvals(matrix)
    return Rank(effective_rank(values), len(values))
