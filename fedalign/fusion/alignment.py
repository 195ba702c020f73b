"""Reorder a model's units, without changing its function, to fit another model; and count the units that move."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.fusion.matching.activations import match_activations
from fedalign.fusion.matching.midpoint import (
    ANNEAL_STEPS,
    LEARNED_STEPS,
    STE_STEPS,
    Midpoint,
    anneal,
    learn_symmetries,
    straight_through,
)
from fedalign.fusion.matching.rotations import find_freedom, match_rotations, value_products
from fedalign.fusion.matching.weights import MAX_SWEEPS, WeightMatcher, followed_by, inverse, unchanged
from fedalign.fusion.scoring import Batches, device_of, example_inputs, reusable
from fedalign.fusion.states import State, average, borrowed, check_alike
from fedalign.neurons import Neurons, Permutations, check_unchanged, permute, trace
from fedalign.seeding import derive_seed, numpy_rng
from fedalign.training.hardware import true_float32
from fedalign.util.progress import Bar

METHODS = ("none", "weight", "activation", "ste", "anneal", "rotation", "learned")
_QUIET_SECONDS = 15
MAX_WIDTH = 4_096


@dataclass(frozen=True)
class Alignment:
    """The result of `align`: a permuted state, and the permutations that gave it."""

    state: State
    """The reordered model."""
    permutations: Permutations
    """For each group that may move, an order: unit i of `state` is the original's unit `order[i]`. A rotated
    stream has none."""
    sweeps: int
    """Passes over the groups: those of the kept descent for `weight`, all for `rotation`, 1 for `activation`, else
    the steps."""
    notes: tuple[str, ...] = ()
    """A sentence on each part of the model that was held fixed."""


class Aligner:
    """Traces a model once, to align many of its states."""

    def __init__(self, model: nn.Module, inputs: Tensor, *, progress: bool = False) -> None:
        self._model, self._inputs, self._progress = model, inputs.to(device_of(model)), progress
        self.neurons: Neurons = trace(model, self._inputs)

    def by_weights(self, reference: State, other: State, seed: int) -> Alignment:
        match = WeightMatcher(self.neurons, reference).match(other, seed)
        return self.apply(other, match.permutations, match.sweeps)

    def search(
        self, reference: State, other: State, method: str, batches: Batches, seed: int, steps: int | None = None
    ) -> Alignment:
        """Align `other` to `reference` by `method`. The methods that use data overwrite the model's weights."""
        if not self.neurons.free:
            return self.apply(other, {}, 0)
        if method == "weight":
            return self.by_weights(reference, other, seed)
        if method == "activation":
            return self.apply(other, match_activations(self._model, self.neurons, reference, other, batches), 1)
        ends = [{name: tensor.to(self._inputs.device) for name, tensor in end.items()} for end in (reference, other)]
        if method in ("rotation", "learned"):
            steps = (steps or LEARNED_STEPS) if method == "learned" else 0
            rotated = self._rotated(ends[0], ends[1], batches, seed, steps=steps)
            return replace(rotated, state={name: rotated.state[name].to(one.device) for name, one in other.items()})
        search, usual = (straight_through, STE_STEPS) if method == "ste" else (anneal, ANNEAL_STEPS)
        midpoint = Midpoint(self._model, self.neurons, ends[0], ends[1], batches)
        with _counting(method, steps or usual, shown=self._progress) as after_step:
            return self.apply(other, search(midpoint, steps or usual, seed, after_step), steps or usual)

    @true_float32()
    def _rotated(self, reference: State, other: State, batches: Batches, seed: int, *, steps: int) -> Alignment:
        freedom = find_freedom(self._model, self.neurons, reference, other, self._inputs)
        batch = next(iter(batches))[0].to(self._inputs.device)
        values = value_products(self._model, freedom, reference, other, batch)
        state, permutations, sweeps = match_rotations(freedom, reference, other, seed, values)
        if steps:
            midpoint = Midpoint(self._model, self.neurons, reference, state, batches)
            with _counting("learned", steps, shown=self._progress) as after_step:
                state, orders = learn_symmetries(midpoint, freedom, steps, seed, after_step)
            permutations, sweeps = followed_by(permutations, orders), steps
        check_unchanged(self._model, other, state, self._inputs)
        return Alignment(state, permutations, sweeps, (*self.neurons.notes, *freedom.notes))

    def apply(self, state: State, permutations: Permutations, sweeps: int) -> Alignment:
        """Permute, and check on a batch that the function is unchanged."""
        permuted = permute(state, self.neurons, permutations)
        check_unchanged(self._model, state, permuted, self._inputs)
        notes = self.neurons.notes + ([] if self.neurons.free else ["no units can move, so nothing was aligned"])
        return Alignment(permuted, permutations, sweeps, tuple(notes))


def align(
    model: nn.Module,
    reference: State,
    other: State,
    *,
    method: str = "weight",
    batches: Batches,
    seed: int = 0,
    steps: int | None = None,
    progress: bool = True,
) -> Alignment:
    """Permute the hidden units of `other` to match `reference`, without changing its function.

    Weight matching departs from Git Re-Basin (arXiv 2209.04836) by descending twice and keeping the closer result: from
    the present order, as published, and from a pass through the layers, which recovers permutations in residual nets.

    Args:
        model: The architecture. Neither it nor the states are changed.
        reference: The state to match.
        other: The state to permute.
        method: "weight" or "activation" matching; a search for a low loss at the midpoint, by "ste" (straight-through
            estimator) or "anneal" (simulated annealing); for transformers "rotation", and its refinement on the
            midpoint's loss, "learned"; or "none", which does not even trace the model.
        batches: Training data. "weight" takes only a few examples, to trace the model and check the result.
        seed: Seeds the search.
        steps: The length of an "ste", "anneal" or "learned" search; by default 100, 1,000 and 500.
        progress: Show those three searches on standard error: as a bar on a terminal, or else a line now and then.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
        >>> state, inputs, labels = model.state_dict(), torch.randn(8, 4), torch.zeros(8, dtype=torch.long)
        >>> shuffled = permute(state, trace(model, inputs), {"0": torch.tensor([2, 0, 1])})
        >>> align(model, state, shuffled, batches=[(inputs, labels)]).permutations
        {'0': tensor([1, 2, 0])}
    """
    _check_method(method)
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    with borrowed(model, [reference, other]) as (reference, other):
        if method == "none":
            return Alignment(other, {}, 0)
        batches = batches if method == "weight" else reusable(batches)
        aligner = Aligner(model, example_inputs(batches), progress=progress)
        return aligner.search(reference, other, method, batches, seed, steps)


def align_many(
    model: nn.Module,
    states: Sequence[State],
    *,
    method: str = "weight",
    batches: Batches,
    seed: int = 0,
    progress: bool = True,
) -> list[Alignment]:
    """Permute all of `states` into the first one's order of units, ready to be averaged.

    Each is matched to the first. With "weight" and three or more, each is then matched to the mean of the others
    until nothing improves (MergeMany in Git Re-Basin), and `sweeps` counts those passes over the models.
    `model`, `method`, `batches`, `seed` and `progress` are as in `align`.
    """
    _check_method(method)
    with borrowed(model, states) as states:
        if method == "none" or len(states) < 2:
            return [Alignment(state, {}, 0) for state in states]
        batches = batches if method == "weight" else reusable(batches)
        aligner = Aligner(model, example_inputs(batches), progress=progress)
        found = [aligner.search(states[0], state, method, batches, seed) for state in states[1:]]
        found.insert(0, replace(found[0], state=states[0], permutations=unchanged(aligner.neurons), sweeps=0))
        if method != "weight" or len(states) == 2:
            return found
        permutations, passes = _match_to_the_mean(aligner.neurons, found, seed)
        back = inverse(permutations[0])
        return [
            aligner.apply(state, followed_by(own, back), passes)
            for state, own in zip(states, permutations, strict=True)
        ]


def _match_to_the_mean(neurons: Neurons, found: list[Alignment], seed: int) -> tuple[list[Permutations], int]:
    states, permutations = [each.state for each in found], [each.permutations for each in found]
    for passes in range(1, MAX_SWEEPS + 1):
        improved = False
        for index in numpy_rng(seed, "merge-many", passes).permutation(len(states)):
            matcher = WeightMatcher(neurons, average(states[:index] + states[index + 1 :]))
            step = matcher.descend(matcher.start(states[index]), derive_seed(seed, "merge-many", passes, int(index)))
            if not all(torch.equal(order, torch.arange(len(order))) for order in step.permutations.values()):
                states[index] = permute(states[index], neurons, step.permutations)
                permutations[index] = followed_by(permutations[index], step.permutations)
                improved = True
        if not improved:
            break
    return permutations, passes


@contextmanager
def _counting(method: str, steps: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step of a search."""
    label, done, said = f"Aligning ({method})", 0, time.monotonic()

    def after_step() -> None:
        nonlocal done, said
        done += 1
        bar.update(done)
        if not bar.is_live and time.monotonic() - said >= _QUIET_SECONDS:
            bar.say(f"{label}: step {done} of {steps}")
            said = time.monotonic()

    with Bar(label, steps, shown=shown) as bar:
        yield after_step


def _check_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"unknown alignment method {method!r}; the choices are {', '.join(METHODS)}")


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
