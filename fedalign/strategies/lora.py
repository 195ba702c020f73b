"""LoRA in a round: mask the factor that a method freezes, refuse conflicting parts, and log the averaging error."""

import glob
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.masks import ListedMask, Mask, drawn
from fedalign.methods.lora.factors import Adapter, Factors, LoraMethod, MeanProduct, find_adapters, stacked
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.parts import UpdateStep
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import Round, Update


def with_frozen_factors(mask: Mask | None, halves: Sequence[ServerHalf], current: Round) -> Mask | None:
    """Add to the strategy's `mask` the weights that the methods among `halves` freeze in the `current` round."""
    freezing = {type(half.method).__name__: half.method.frozen_weights(current.number) for half in halves}
    names = [name for frozen in freezing.values() for name in frozen]
    if mask is None:
        return Mask(0, 1.0, tuple(map(glob.escape, names))) if names else None
    if not (names or any(lora_methods(halves))):
        return mask
    frozen = drawn(mask, {name: current.start[name] for name in current.parameters})
    for method in lora_methods(halves):
        if method.mixes_ranks and any(frozen[name].any() for name in _factors(method) if name in frozen):
            raise InputError(
                f"{type(method).__name__} changes every entry of an adapter, and the strategy's mask holds some; "
                'set strategy.name = "fedavg"'
            )
    if names and mask.reverses:
        raise InputError(
            f"{next(filter(freezing.get, freezing))} freezes {names[0]} for the whole round, and the strategy's mask "
            'reverses half-way; set strategy.name = "fedavg" or "fedpfn"'
        )
    return ListedMask.of(frozen | _whole(names, current.start), reverses=False) if names else mask


def never_trained(halves: Sequence[ServerHalf], weights: State) -> State:
    """True for the entries of `weights` that a method among `halves` freezes in every round."""
    return _whole([name for half in halves for name in half.method.frozen_weights(None)], weights)


def check_lora_methods(halves: Sequence[ServerHalf], aggregator: Aggregator, kept_local: Sequence[str]) -> None:
    """Refuse the parts that would undo a LoRA method among `halves`, or be undone by it."""
    chosen = list(lora_methods(halves))
    if len(chosen) > 1:
        listed = " and ".join(type(method).__name__ for method in chosen)
        raise InputError(f"local.name: {listed} each decide how adapters are averaged; choose one")
    for method in chosen:
        who = type(method).__name__
        if method.mixes_ranks and (kept := set(_factors(method)).intersection(kept_local)):
            raise InputError(f"{who} needs both factors of every adapter to be shared, and {min(kept)} is kept local")
        finishing = [half.method for half in halves if half.method.overrides("finish")]
        others = [type(other).__name__ for other in finishing if other is not method]
        others += [] if type(aggregator).finish is Aggregator.finish else ["any aggregator but the mean"]
        if method in finishing and others:
            raise InputError(f"{who} makes the next adapters by itself, which conflicts with {others[0]}")


def lora_methods(halves: Sequence[ServerHalf]) -> Iterator[LoraMethod]:
    """The federated LoRA methods among `halves`."""
    return (half.method for half in halves if isinstance(half.method, LoraMethod))


def _factors(method: LoraMethod) -> list[str]:
    return [name for adapter in method.adapters for name in (adapter.b, adapter.a)]


def _whole(names: Iterable[str], weights: State) -> State:
    return {name: torch.ones_like(weights[name], dtype=torch.bool) for name in names}


class AveragingError(UpdateStep):
    """Logs ‖B·A − P‖ / ‖P − B₀·A₀‖ over all shared adapters, with P the clients' weighted mean product.

    B·A is the round's result, and B₀·A₀ its start. So it is a share of the change that exact averaging would make.
    A server optimiser's step, and privacy's noise, count as error.
    """

    def __init__(self) -> None:
        self._means: dict[Adapter, MeanProduct] = {}

    def process(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        shared = (name for name in current.parameters if name not in current.kept_local)
        self._means = {adapter: MeanProduct() for adapter in find_adapters(shared)}
        for update in updates:
            for adapter, mean in self._means.items():
                mean.add(adapter.read(update.state), update.examples)
            yield update

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        if not self._means or not current.accepted:
            return {}
        squares = []
        for adapter, mean in self._means.items():
            b, a = mean.factors()
            differences = [stacked([(-b, a), adapter.read(end)]) for end in (model, current.start)]
            squares.append(torch.stack([_square_norm(factors) for factors in (*differences, (b, a))]))
        error, change, size = torch.stack(squares).sum(0).tolist()
        # Below this, the change is lost in the rounding of the sums.
        if not change > 1e-14 * size:
            return {}
        return {"lora_error": math.sqrt(max(float(error / change), 0.0))}


def _square_norm(factors: Factors) -> Tensor:
    """‖B·A‖², without forming the product."""
    b, a = factors
    return ((b.mT @ b) * (a @ a.mT)).sum()
