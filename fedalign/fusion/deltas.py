"""Merge fine-tunes by their deltas from a base, one tensor at a time."""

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
    """`base` + `scale` · `rule(deltas, weights, **options)` for each tensor. A delta is a state's less the base's.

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
    """The work of `merge_deltas` that every scale shares. The tensors named in `averaged` have no use for the base."""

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
