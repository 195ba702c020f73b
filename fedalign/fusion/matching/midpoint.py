"""Searches that lower the loss of the midpoint itself."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedalign.fusion.batchnorm import batch_statistics, without_lone_examples
from fedalign.fusion.matching.orders import followed_by, unchanged
from fedalign.fusion.matching.weights import WeightMatcher
from fedalign.fusion.scoring import Batches, device_of
from fedalign.fusion.states import State, interpolate
from fedalign.neurons import Neurons, Permutations, UnitGroup, permute
from fedalign.seeding import derive_seed, numpy_rng
from fedalign.training import objective_of

STE_STEPS = 100
_STE_STRIDE = 0.05
_STE_MOMENTUM = 0.9
ANNEAL_STEPS = 1_000
_FIRST_HEAT, _LAST_HEAT = 0.2, 0.002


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
