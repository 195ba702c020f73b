"""Fit a federated LoRA method to the round: add its frozen factor to the mask, and refuse what conflicts with it."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.masks import ListedMask, Mask, drawn
from fedalign.methods.lora.factors import LoraMethod
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import Round

if TYPE_CHECKING:
    from fedalign.strategies.fedavg import FedAvg


def with_frozen_factors(mask: Mask | None, halves: Sequence[ServerHalf], current: Round) -> Mask | None:
    """The strategy's `mask` for the `current` round, made to freeze what a LoRA method among `halves` does."""
    for method in _lora_methods(halves):
        who, names = type(method).__name__, method._frozen(current.number)
        if mask is None:
            return Mask(0, 1.0, tuple(map(glob.escape, names))) if names else None
        frozen = drawn(mask, {name: current.start[name] for name in current.parameters})
        if method._mixes_ranks and any(frozen[name].any() for name in _factors(method) if name in frozen):
            raise InputError(
                f"{who} changes every entry of an adapter, and the strategy's mask holds some; "
                'set strategy.name = "fedavg"'
            )
        if names and mask.reverses:
            raise InputError(
                f"{who} freezes a factor for the whole round, and the strategy's mask reverses half-way; "
                'set strategy.name = "fedavg" or "fedpfn"'
            )
        if names:
            return ListedMask.of(frozen | _whole(names, current.start), reverses=False)
    return mask


def never_trained(halves: Sequence[ServerHalf], weights: State) -> State:
    """True for the entries of `weights` that a LoRA method among `halves` freezes in every round."""
    return _whole([name for method in _lora_methods(halves) for name in method._frozen(None)], weights)


def check_lora_methods(strategy: "FedAvg", model: nn.Module | None) -> None:
    """Refuse the parts of `strategy` that would undo a LoRA method among its own, or be undone by it."""
    halves, aggregator, kept_local = strategy.server_halves, strategy.aggregator, strategy.kept.names
    chosen = list(_lora_methods(halves))
    if len(chosen) > 1:
        listed = " and ".join(type(method).__name__ for method in chosen)
        raise InputError(f"local.name: {listed} each decide how adapters are averaged; choose one")
    for method in chosen:
        who = type(method).__name__
        if method._mixes_ranks and (kept := set(_factors(method)).intersection(kept_local)):
            raise InputError(f"{who} needs both factors of every adapter to be shared, and {min(kept)} is kept local")
        finishing = [half.method for half in halves if half.method.overrides("finish")]
        others = [type(other).__name__ for other in finishing if other is not method]
        others += [] if type(aggregator).finish is Aggregator.finish else ["any aggregator but the mean"]
        if method in finishing and others:
            raise InputError(f"{who} makes the next adapters by itself, which conflicts with {others[0]}")
        # A user's `mask` may count its calls, so that one is left for the round to refuse.
        if model is not None and not strategy.needs.edits_model:
            first = Round(1, model.state_dict(), list(strategy.parameter_names or ()), [], [])
            with_frozen_factors(strategy.mask(1), halves, first)


def _lora_methods(halves: Sequence[ServerHalf]) -> Iterator[LoraMethod]:
    return (half.method for half in halves if isinstance(half.method, LoraMethod))


def _factors(method: LoraMethod) -> list[str]:
    return [name for adapter in method.adapters for name in (adapter.b, adapter.a)]


def _whole(names: Iterable[str], weights: State) -> State:
    return {name: torch.ones_like(weights[name], dtype=torch.bool) for name in names}
