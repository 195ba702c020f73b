"""Units moved: how far two models' neurons are from aligned, whatever their losses say."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import nn

from fedalign.errors import InputError
from fedalign.fusion.matching.weights import WeightMatcher
from fedalign.fusion.scoring import Batches, device_of, example_inputs
from fedalign.fusion.states import State, check_alike
from fedalign.neurons import trace

MAX_WIDTH = 4_096


@dataclass(frozen=True)
class UnitsMoved:
    """The result of `units_moved`. Units that cannot be permuted are not counted."""

    share: float | None
    """Of all hidden units, the share that left their place. None if it cannot be measured; `notes` then says why."""
    by_layer: dict[str, float]
    """The same for each unit group, under the name of the first layer that writes it."""
    notes: tuple[str, ...] = ()
    """A sentence on each part of the model that was not counted."""


def units_moved(
    model: nn.Module, reference: State, other: State, *, batches: Batches, seed: int = 0, max_width: int = MAX_WIDTH
) -> UnitsMoved:
    """Weight-match `other` to `reference`, and give the share of hidden units that leave their place.

    Zero means that the neurons are aligned already. Independently trained models give nearly one.

    Args:
        model: The architecture. Neither it nor the states are changed.
        reference: The state to match.
        other: The state whose units are counted.
        batches: A few examples, to trace the model with.
        seed: Seeds the order in which layers are matched.
        max_width: A model with a wider layer is not measured, since memory grows with the square of the width.

    Examples:
        >>> from fedalign.neurons import permute
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        >>> state, inputs, labels = model.state_dict(), torch.randn(8, 3), torch.zeros(8, dtype=torch.long)
        >>> swapped = permute(state, trace(model, inputs), {"0": torch.tensor([1, 0, 2, 3])})
        >>> units_moved(model, state, swapped, batches=[(inputs, labels)])
        UnitsMoved(share=0.5, by_layer={'0': 0.5}, notes=())
    """
    check_alike([model.state_dict(), reference, other])
    inputs = example_inputs(batches).to(device_of(model))
    try:
        neurons = trace(model, inputs)
    except InputError as error:
        return UnitsMoved(None, {}, (str(error),))
    except Exception as error:
        # Tracing also calls the model with swapped weights, which not every model that trains allows.
        return UnitsMoved(None, {}, (f"model {type(model).__name__} cannot be traced: {error}",))
    if not neurons.free:
        return UnitsMoved(None, {}, ("the model has no hidden units that can be permuted", *neurons.notes))
    if (widest := max(neurons.free, key=lambda group: group.size)).size > max_width:
        return UnitsMoved(
            None, {}, (f"{widest.name} has {widest.size:,} units, and at most {max_width:,} are matched",)
        )
    matched = {axis.tensor for group in neurons.free for axis in group.axes if not axis.is_statistic}
    # Matching multiplies weights in float32, and would read an overflow as no unit moved.
    if not all(state[name].float().square().sum().isfinite() for state in (reference, other) for name in matched):
        return UnitsMoved(None, {}, ("some weights are huge or not finite",))
    orders = WeightMatcher(neurons, reference).match(other, seed).permutations
    moved = {name: int((order != torch.arange(len(order))).sum()) for name, order in orders.items()}
    by_layer = {name: count / len(orders[name]) for name, count in moved.items()}
    return UnitsMoved(sum(moved.values()) / sum(map(len, orders.values())), by_layer, tuple(neurons.notes))


def mean_moved(pairs: Sequence[UnitsMoved]) -> UnitsMoved:
    """The mean over those of `pairs` that were measured, with the notes of all."""
    shares = [pair.share for pair in pairs if pair.share is not None]
    layers = dict.fromkeys(layer for pair in pairs for layer in pair.by_layer)
    by_layer = {layer: fmean(pair.by_layer[layer] for pair in pairs if layer in pair.by_layer) for layer in layers}
    notes = dict.fromkeys(note for pair in pairs for note in pair.notes)
    return UnitsMoved(fmean(shares) if shares else None, by_layer, tuple(notes))
