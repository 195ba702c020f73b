"""Merge fine-tunes by their deltas from a base, one tensor at a time: task arithmetic, TIES and DARE."""

import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedalign.errors import InputError
from fedalign.fusion.states import State, average, check_alike
from fedalign.models.backbone import weights_fingerprint
from fedalign.seeding import torch_rng

Tensors = Mapping[str, Tensor]
Rule = Callable[..., Tensor]
# Extrapolating these could give a negative variance.
_STATISTICS = ("running_mean", "running_var")
TIES_DENSITY = 0.2
DARE_DENSITY = 0.5


def merge_deltas(
    rule: Rule,
    base: Tensors,
    states: Sequence[Tensors],
    weights: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
    seed: int = 0,
    **options: Any,
) -> State:
    """`base` + `scale` · `rule(deltas, weights, **options)` for each tensor. A delta is a state minus the base.

    BatchNorm's statistics and integer tensors are averaged instead. No state is changed.

    Args:
        rule: Makes one tensor of a list of deltas, which it may edit, and a list of weights. If it has an argument
            `generator`, it gets a seeded one, on the CPU.
        base: The model that all of `states` were trained from. Unlike `fedalign fuse`, this does not check that.
        states: The fine-tunes. With a `StoredState` for each, only one tensor of each is in memory at a time.
        weights: A weight for each state, as it is. 1 each by default.
        scale: Multiplies the merged delta.
        seed: Seeds the `generator`.
        options: For `rule`.

    Examples:
        >>> def median(deltas, weights):
        ...     return torch.stack(deltas).median(dim=0).values
        >>> merge_deltas(median, {"w": torch.tensor(1.0)}, [{"w": torch.tensor(w)} for w in (2.0, 3.0, 90.0)])
        {'w': tensor(3.)}
    """
    return MergedDelta(rule, base, states, weights, seed=seed, options=options).at(scale)


class MergedDelta:
    """The merged delta of `merge_deltas`, to be added at any scale. Tensors named in `averaged` take the plain mean."""

    def __init__(
        self,
        rule: Rule,
        base: Tensors,
        states: Sequence[Tensors],
        weights: Sequence[float] | None,
        *,
        seed: int,
        options: Mapping[str, Any],
        averaged: Container[str] = (),
    ) -> None:
        check_alike(states and [base, *states])
        weights = checked_weights(weights, len(states))
        self._base, self._deltas, self._means = base, State(), State()
        for name, start in base.items():
            if name in averaged or name.endswith(_STATISTICS) or not start.is_floating_point():
                self._means |= average([{name: state[name]} for state in states], [abs(one) for one in weights])
                continue
            start = start.detach().to(torch.promote_types(start.dtype, torch.float32))
            # A constant buffer may hold −inf, which no difference survives.
            deltas = [(end - start).where(end != start, 0) for end in (one[name].detach().to(start) for one in states)]
            if "generator" in inspect.signature(rule).parameters:
                # Seeded by content, so that a tied weight draws the same under each of its names.
                content = weights_fingerprint({"base": start, "delta": deltas[0]})
                options = {**options, "generator": torch_rng(seed, "merge", content)}
            merged = rule(deltas, list(weights), **options)
            if not isinstance(merged, Tensor) or merged.shape != start.shape or not merged.isfinite().all():
                raise InputError(f"merging {name!r} did not give a finite tensor of its shape, {tuple(start.shape)}")
            self._deltas[name] = merged.to(start)

    def at(self, scale: float) -> State:
        check_scale(scale)
        return {
            name: self._means[name] if name in self._means else (start.detach() + scale * self._deltas[name]).to(start)
            for name, start in self._base.items()
        }


def checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(weights) != count:
        raise InputError(f"{count} models need {count} weights, not {len(weights)}")
    if not 0 < sum(map(abs, weights)) < math.inf:
        raise InputError(f"weights must be finite and not all zero, but are {weights}")
    return weights


def check_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise InputError(f"the scale must be finite, not {scale}")


def check_density(density: float) -> None:
    if not 0 < density <= 1:
        raise InputError(f"the density is the share of entries that are kept, above 0 and up to 1, not {density}")


def likeness(base: Tensors, state: Tensors, names: Sequence[str]) -> float:
    """The correlation of the two models' tensors of these `names`, as a mean weighted by size.

    It is near 1 for a fine-tune and its base, and near 0 for models from different starts.
    """
    total = size = 0.0
    for name in names:
        first, second = (one - one.mean() for one in (base[name].float().flatten(), state[name].float().flatten()))
        if norms := float(first.norm() * second.norm()):
            total, size = total + len(first) * float(first @ second) / norms, size + len(first)
    return total / size if size else 1.0


def task_arithmetic(
    base: Tensors, states: Sequence[Tensors], weights: Sequence[float] | None = None, *, scale: float = 1.0
) -> State:
    """Add the fine-tunes' deltas τᵢ to their base: θ₀ + `scale` · Σwᵢτᵢ. A negative weight takes a delta away.

    See Ilharco et al., arXiv 2212.04089. `base`, `states`, `weights` and `scale` are as in `merge_deltas`.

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


def ties(
    base: Tensors,
    states: Sequence[Tensors],
    weights: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
    density: float = TIES_DENSITY,
) -> State:
    """Trim each delta to its largest entries, elect each entry's sign by their sum, and average those that agree.

    This is TIES (Yadav et al., arXiv 2306.01708). Each tensor is trimmed on its own, as in mergekit, where FusionBench
    trims the whole model and sums. Entries as large as the last that is kept all stay, and a tied vote gives zero.
    `density` is the share of each tensor's entries that is kept. `base`, `states`, `weights` and `scale` are as in
    `merge_deltas`, but no weight may be negative.

    Examples:
        >>> states = [{"w": torch.tensor(w)} for w in ([4.0, 1.0], [2.0, 0.5], [-3.0, 2.0])]
        >>> ties({"w": torch.zeros(2)}, states, density=0.5)
        {'w': tensor([3., 0.])}
    """
    return merge_deltas(trimmed_agreeing_mean, base, states, weights, scale=scale, density=density)


def trimmed_agreeing_mean(deltas: Sequence[Tensor], weights: Sequence[float], density: float = TIES_DENSITY) -> Tensor:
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


def dare(
    base: Tensors,
    states: Sequence[Tensors],
    weights: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
    density: float = DARE_DENSITY,
    elect_signs: bool = False,
    seed: int = 0,
) -> State:
    """Keep each entry of each delta with the chance `density`, divide it by that chance, and add up the deltas.

    This is DARE (Yu et al., arXiv 2311.03099); mergekit restores the L1 norm instead of dividing.
    With `elect_signs`, those that agree in sign are averaged instead, as in `ties`. `base`, `states`, `weights`,
    `scale` and `seed` are as in `merge_deltas`.

    Examples:
        >>> dare({"w": torch.zeros(100)}, [{"w": torch.ones(100)}], density=0.25)["w"].unique()
        tensor([0., 4.])
    """
    rule = dropped_agreeing_mean if elect_signs else dropped_sum
    return merge_deltas(rule, base, states, weights, scale=scale, seed=seed, density=density)


def dropped_sum(
    deltas: Sequence[Tensor], weights: Sequence[float], generator: torch.Generator, density: float = DARE_DENSITY
) -> Tensor:
    return weighted_sum(_drop(deltas, generator, density), weights)


def dropped_agreeing_mean(
    deltas: Sequence[Tensor], weights: Sequence[float], generator: torch.Generator, density: float = DARE_DENSITY
) -> Tensor:
    return agreeing_mean(_drop(deltas, generator, density), weights)


def _drop(deltas: Sequence[Tensor], generator: torch.Generator, density: float) -> Sequence[Tensor]:
    check_density(density)
    for delta in deltas:
        kept = torch.rand(delta.shape, generator=generator) < density
        delta.mul_(kept.to(delta.device)).div_(density)
    return deltas
