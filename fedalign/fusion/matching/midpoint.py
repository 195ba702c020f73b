"""Searches that lower the loss of the midpoint itself: straight-through, annealing, and learned symmetries."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedalign.fusion.batchnorm import batch_statistics, without_lone_examples
from fedalign.fusion.matching.rotations import Freedom
from fedalign.fusion.matching.symmetries import (
    fixing_ones,
    map_inside_heads,
    maps_shape,
    mix_units,
    nearest_allowed,
    rotate_stream,
    scale_ungated,
)
from fedalign.fusion.matching.weights import WeightMatcher, better_order, followed_by, unchanged
from fedalign.fusion.scoring import Batches, device_of
from fedalign.fusion.states import State, interpolate
from fedalign.neurons import Neurons, Permutations, UnitGroup, permute
from fedalign.neurons.permuting import call_with
from fedalign.seeding import derive_seed, numpy_rng
from fedalign.training import objective_of

STE_STEPS = 100
_STE_STRIDE = 0.05
_STE_MOMENTUM = 0.9
ANNEAL_STEPS = 1_000
_FIRST_HEAT, _LAST_HEAT = 0.2, 0.002
LEARNED_STEPS = 500
_BATCH = 32
_RATE, _ORDER_RATE = 0.02, 0.06
_AROUND_THE_MIDPOINT = (0.4, 0.6)


class Midpoint:
    """The model halfway between `reference` and a permutation of `other`. BatchNorm uses each batch's statistics."""

    def __init__(self, model: nn.Module, neurons: Neurons, reference: State, other: State, batches: Batches) -> None:
        self.model, self.neurons, self.reference, self.other = model, neurons, reference, other
        device = device_of(model)
        self.batches = [(inputs.to(device), labels.to(device)) for inputs, labels in without_lone_examples(batches)]

    def loss(self, permutations: Permutations) -> float:
        self._load(permutations)
        with batch_statistics(self.model), torch.no_grad():
            total = sum(float(self._batch_loss(*batch)) * len(batch[0]) for batch in self.batches)
        return math.inf if math.isnan(total) else total / sum(len(inputs) for inputs, _ in self.batches)

    def gradient(self, permutations: Permutations, inputs: Tensor, labels: Tensor) -> State:
        self._load(permutations)
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        frozen = [tensor for tensor in parameters.values() if tensor.is_floating_point() and not tensor.requires_grad]
        try:
            for tensor in frozen:
                tensor.requires_grad_(True)
            wanted = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
            with batch_statistics(self.model), torch.enable_grad():
                loss = self._batch_loss(inputs, labels)
                gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
        finally:
            for tensor in frozen:
                tensor.requires_grad_(False)
        return dict(zip(wanted, gradients, strict=True))

    def _load(self, permutations: Permutations) -> None:
        self.model.load_state_dict(interpolate(self.reference, permute(self.other, self.neurons, permutations), 0.5))

    def _batch_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return objective_of(self.model)(self.model, inputs, labels)


def straight_through(
    midpoint: Midpoint, steps: int, seed: int, after_step: Callable[[], None] = lambda: None
) -> Permutations:
    """The straight-through estimator of Git Re-Basin (arXiv 2209.04836).

    Free weights start at the reference. Each step matches the other model to them and moves them against the
    midpoint's gradient, by a set share of each tensor's norm so that no rate needs tuning. The permutation is
    scored on all the data after each pass, and the best is kept; the first is weight matching's.
    """
    free = dict(midpoint.reference)
    match = WeightMatcher(midpoint.neurons, free).match(midpoint.other, seed)
    best, lowest = match.permutations, midpoint.loss(match.permutations)
    velocity: State = {}
    for step, batch in zip(range(1, steps + 1), itertools.cycle(midpoint.batches)):
        for name, gradient in midpoint.gradient(match.permutations, *batch).items():
            velocity[name] = gradient + _STE_MOMENTUM * velocity.get(name, 0.0)
            stride = _STE_STRIDE * midpoint.reference[name].norm() / velocity[name].norm()
            free[name] = free[name] - (stride * velocity[name]).nan_to_num(0, 0, 0)
        WeightMatcher(midpoint.neurons, free).descend(match, derive_seed(seed, "ste", step), limit=1)
        ends_pass = step % len(midpoint.batches) == 0 or step == steps
        if ends_pass and (loss := midpoint.loss(match.permutations)) < lowest:
            best, lowest = match.permutations, loss
        after_step()
    return best


def anneal(midpoint: Midpoint, steps: int, seed: int, after_step: Callable[[], None] = lambda: None) -> Permutations:
    """Simulated annealing (Entezari et al., arXiv 2110.06296), from the present order.

    Each step swaps a pair of units in every group. The energy is the midpoint's loss, which differs from its barrier
    by a constant. The temperature is a falling share of the mean change so far, so it needs no scale.
    """
    rng = numpy_rng(seed, "anneal")
    best = current = unchanged(midpoint.neurons)
    lowest = energy = midpoint.loss(current)
    changes = 0.0
    for step, heat in enumerate(np.geomspace(_FIRST_HEAT, _LAST_HEAT, steps), start=1):
        proposal = followed_by(current, {group.name: _swap(group, rng) for group in midpoint.neurons.free})
        loss = midpoint.loss(proposal)
        changes += abs(loss - energy) if math.isfinite(loss - energy) else 0.0
        if loss - energy <= heat * changes / step * rng.exponential():
            current, energy = proposal, loss
        if energy < lowest:
            best, lowest = current, energy
        after_step()
    return best


def _swap(group: UnitGroup, rng: np.random.Generator) -> Tensor:
    """Swap two units of one block or, now and then where that is allowed, two whole blocks."""
    order = np.arange(group.size).reshape(group.blocks, -1)
    whole = group.blocks_move and group.blocks > 1 and rng.integers(order.shape[1]) == 0
    items = order if whole else order[rng.integers(group.blocks)]
    # A unit may draw itself: were every step a true swap in every group, all would be stuck with one parity.
    pair = rng.integers(len(items), size=2)
    items[pair] = items[pair[::-1]]
    return torch.from_numpy(order.flatten()).long()


class _Maps:
    """The unknowns, all of which start at no change. Exponentials keep a map a rotation, or invertible."""

    def __init__(self, freedom: Freedom, state: State) -> None:
        self._freedom, self._state = freedom, state
        like = next(tensor for tensor in state.values() if tensor.is_floating_point())
        sides = [group.size - (group in freedom.centred) for group in freedom.streams]
        self._turns = [like.new_zeros(side, side) for side in sides]
        norms = (axis.tensor for group in freedom.streams for axis in group.with_role("scale"))
        self._gains = {name: torch.zeros_like(state[name]) for name in norms}
        self._insides = {pair: like.new_zeros(maps_shape(*pair)) for pair in freedom.circuits}
        self._scales = {group: like.new_zeros(group.size) for group in freedom.gated}
        units = [group for group in freedom.permuted.free if group.kind != "heads"]
        self._scores = {group: torch.eye(group.size).to(like) for group in units}
        self.orders = unchanged(freedom.permuted)

    def optimizer(self) -> torch.optim.Optimizer:
        smooth = [*self._turns, *self._gains.values(), *self._insides.values(), *self._scales.values()]
        scores = list(self._scores.values())
        for tensor in smooth + scores:
            tensor.requires_grad_()
        return torch.optim.Adam([{"params": smooth, "lr": _RATE}, {"params": scores, "lr": _ORDER_RATE}])

    def state(self) -> State:
        """The model under the present maps. A permutation passes its gradient straight through to its scores."""
        state = self._state
        for group, scale in self._scales.items():
            state = scale_ungated(state, group, scale.exp())
        for group, scores in self._scores.items():
            order = self.orders[group.name]
            if (better := better_order(group, scores.detach().cpu()[:, order])) is not None:
                order = self.orders[group.name] = order[better]
            if not torch.is_grad_enabled() or any(axis.conv_groups > 1 for axis in group.axes):
                state = permute(state, self._freedom.permuted, {group.name: order})
            else:
                state = mix_units(state, group, torch.eye(group.size)[order].to(scores) + (scores - scores.detach()))
        for (group, circuit), inside in self._insides.items():
            state = map_inside_heads(state, group, circuit, nearest_allowed(group, circuit, inside).matrix_exp())
        gains = {name: self._state[name] * change.exp() for name, change in self._gains.items()}
        for group, turn in zip(self._freedom.streams, self._turns, strict=True):
            rotation = (turn - turn.T).matrix_exp()
            state = rotate_stream(state, group, fixing_ones(rotation) if len(turn) < group.size else rotation, gains)
        return state


def learn_symmetries(
    midpoint: Midpoint, freedom: Freedom, steps: int, seed: int, after_step: Callable[[], None] = lambda: None
) -> tuple[State, Permutations]:
    """Learn every symmetry at once, by gradient descent on the loss near the midpoint (Theus et al., arXiv 2506.22712).

    Returns the other model of `midpoint` under the learned maps, and their permutations. If the maps do not lower the
    loss, the model is returned unchanged.
    """
    model, maps, rng = midpoint.model, _Maps(freedom, midpoint.other), numpy_rng(seed, "learned")
    inputs, labels = (torch.cat(parts) for parts in zip(*midpoint.batches, strict=True))
    optimizer, objective = maps.optimizer(), objective_of(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.from_numpy(rng.permutation(len(inputs))[:_BATCH]).to(inputs.device)
        with batch_statistics(model), torch.enable_grad():
            mixed = _between(midpoint.reference, maps.state(), rng.uniform(*_AROUND_THE_MIDPOINT), model)
            loss = objective.loss(objective.logits(call_with(model, mixed, inputs[rows])), labels[rows])
            unknowns = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            optimizer.zero_grad()
            loss.backward(inputs=unknowns)
        if loss.isfinite():
            optimizer.step()
            schedule.step()
        after_step()
    with torch.no_grad():
        learned = maps.state()
    after = Midpoint(model, midpoint.neurons, midpoint.reference, learned, midpoint.batches)
    return (learned, maps.orders) if after.loss({}) < midpoint.loss({}) else (midpoint.other, {})


def _between(start: State, end: State, alpha: float, model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: start[name].lerp(end[name], alpha) for name, _ in model.named_parameters(remove_duplicate=False)}
