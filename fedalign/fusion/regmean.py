"""RegMean (Jin et al., arXiv 2212.09849)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from fedalign.errors import InputError
from fedalign.fusion.moments import TRANSPOSED, as_matrix, as_tensors
from fedalign.fusion.states import State, average, normalised

RIDGE = 0.1
# Moments are measured in float32, so an eigenvalue under this share of the largest is rounding.
_RESOLUTION = 1e-6


def regmean(
    states: Sequence[State], moments: Iterable[State], weights: Sequence[float] | None = None, *, ridge: float = RIDGE
) -> State:
    """Give each layer the weights that best repeat every model's outputs of that layer, on that model's own inputs.

    W = W̄ + Σpᵢ(Wᵢ − W̄)Gᵢ·(ΣpᵢGᵢ + r·I)⁻¹, where W̄ is the weighted mean. The ridge, which pulls towards W̄, is our
    addition to Jin et al. (arXiv 2212.09849). Tensors with no moment are averaged: norms, embeddings, transposed
    convolutions and recurrent layers. A text's padding counts among a layer's inputs.

    Args:
        states: The models, which should be aligned first.
        moments: For each of them its Gᵢ, from `input_moments`. A generator keeps only one model's in memory.
        weights: A weight for each model, scaled to the shares pᵢ. Equal by default.
        ridge: r, as a share of the mean diagonal of ΣpᵢGᵢ. The larger it is, the nearer the result is to the mean.

    Here each model has only seen one of the two inputs, and keeps its weight for that:

    Examples:
        >>> states = [{"weight": torch.tensor([[1.0, 0.0]])}, {"weight": torch.tensor([[0.0, 3.0]])}]
        >>> moments = [{"weight": torch.diag(seen)[None]} for seen in torch.eye(2)]
        >>> regmean(states, moments, ridge=0)
        {'weight': tensor([[1., 3.]])}
    """
    mean, problem = average(states, weights), LeastSquares()
    for state, own, share in zip_longest(states, moments, normalised(weights, len(states))):
        if state is None or own is None:
            raise InputError(f"{len(states)} models need {len(states)} sets of moments")
        problem.add(state, own, share)
    return problem.solve(mean, ridge)


def check_ridge(ridge: float) -> None:
    if isinstance(ridge, bool) or not isinstance(ridge, int | float) or not 0 <= ridge < math.inf:
        raise InputError(f"RegMean's ridge must be a number, 0 or more, not {ridge!r}")


class LeastSquares:
    """RegMean's two sums, ΣpᵢGᵢ and ΣpᵢWᵢGᵢ, to which models are added one at a time."""

    def __init__(self) -> None:
        self._moments: State = {}
        self._targets: State = {}

    def add(self, state: Mapping[str, Tensor], moments: State, weight: float) -> None:
        for key, moment in moments.items():
            if not moment.isfinite().all():
                raise InputError(f"the inputs that reach {key!r} are not finite in one of the models")
            if key.removesuffix(TRANSPOSED) not in state or as_matrix(state, key, moment).shape[2] != moment.shape[2]:
                raise InputError(f"the moment {key!r} does not fit the model")
            matrix = as_matrix(state, key, moment).detach().double()
            weighted = weight * moment.to(matrix)
            self._moments[key] = self._moments.get(key, 0) + weighted
            self._targets[key] = self._targets.get(key, 0) + matrix @ weighted

    def solve(self, mean: State, ridge: float, frozen: State | None = None) -> State:
        """`mean` with each layer solved for. The `frozen` entries stay as they are, and the others make up for it."""
        check_ridge(ridge)
        free = {name: torch.ones_like(one, dtype=torch.bool) for name, one in mean.items()}
        free |= {name: ~one for name, one in (frozen or {}).items()}
        solved = dict(mean)
        for key, moment in self._moments.items():
            matrix = as_matrix(mean, key, moment).double()
            parts = moment, self._targets[key] - matrix @ moment, as_matrix(free, key, moment)
            step = torch.stack([_step(*group, ridge) for group in zip(*parts, strict=True)])
            solved |= {name: one.to(mean[name].dtype) for name, one in as_tensors(matrix + step, key, mean).items()}
        return solved


def _step(moment: Tensor, residual: Tensor, free: Tensor, ridge: float) -> Tensor:
    """The S that solves S·(`moment` + r·I) = `residual` in the `free` entries, and is zero in the others."""
    step, penalty = torch.zeros_like(residual), ridge * float(moment.diagonal().mean())
    system = moment + penalty * torch.eye(len(moment)).to(moment)

    def divided(rows: Tensor, by: Tensor) -> Tensor:
        # Cholesky is quicker, but needs a ridge that outweighs the rounding.
        if penalty and ridge >= _RESOLUTION * len(moment):
            return torch.cholesky_solve(rows.T, torch.linalg.cholesky(by)).T
        return rows @ torch.linalg.pinv(by, rtol=_RESOLUTION, hermitian=True)

    if free.all():
        return divided(residual, system)
    # Under a mask, each output has its own unknowns.
    for row, own in enumerate(free):
        kept = own.nonzero()[:, 0]
        step[row, kept] = divided(residual[row, kept][None], system.index_select(0, kept).index_select(1, kept))[0]
    return step
