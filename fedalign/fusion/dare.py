"""DARE (Yu et al., arXiv 2311.03099)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedalign.fusion.deltas import Tensors, check_density, merge_deltas
from fedalign.fusion.states import State
from fedalign.fusion.task_arithmetic import weighted_sum
from fedalign.fusion.ties import agreeing_mean

DENSITY = 0.5


def dare(
    base: Tensors,
    states: Sequence[Tensors],
    weights: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
    density: float = DENSITY,
    elect_signs: bool = False,
    seed: int = 0,
) -> State:
    """Keep each entry of each delta with the chance `density`, divide it by that chance, and add up the deltas.

    With `elect_signs`, those that agree in sign are averaged instead, as in `ties`. `base`, `states`, `weights`,
    `scale` and `seed` are as in `merge_deltas`.

    Examples:
        >>> dare({"w": torch.zeros(100)}, [{"w": torch.ones(100)}], density=0.25)["w"].unique()
        tensor([0., 4.])
    """
    rule = dropped_agreeing_mean if elect_signs else dropped_sum
    return merge_deltas(rule, base, states, weights, scale=scale, seed=seed, density=density)


def dropped_sum(
    deltas: Sequence[Tensor], weights: Sequence[float], generator: torch.Generator, density: float = DENSITY
) -> Tensor:
    return weighted_sum(_drop(deltas, generator, density), weights)


def dropped_agreeing_mean(
    deltas: Sequence[Tensor], weights: Sequence[float], generator: torch.Generator, density: float = DENSITY
) -> Tensor:
    return agreeing_mean(_drop(deltas, generator, density), weights)


def _drop(deltas: Sequence[Tensor], generator: torch.Generator, density: float) -> Sequence[Tensor]:
    check_density(density)
    for delta in deltas:
        kept = torch.rand(delta.shape, generator=generator) < density
        delta.mul_(kept.to(delta.device)).div_(density)
    return deltas
