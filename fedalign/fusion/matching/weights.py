"""Weight matching (Ainsworth et al., "Git Re-Basin", arXiv 2209.04836), and the orders of units that it solves for."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedalign.fusion.matching.symmetries import head_similarity
from fedalign.fusion.states import State
from fedalign.neurons import Axis, Neurons, Permutations, UnitGroup, permute
from fedalign.seeding import numpy_rng

MAX_SWEEPS = 200
# Similarities are float32 products, so a smaller relative gain may be rounding, and following it may never end.
_ROUNDING = 2e-7


@dataclass
class Match:
    """A search in progress: `state` is the other model's scored tensors under `permutations`."""

    state: State
    permutations: Permutations
    sweeps: int = 0


class WeightMatcher:
    """Matches models to one reference."""

    def __init__(self, neurons: Neurons, reference: State) -> None:
        self._neurons = neurons
        # Attention's weights depend on the basis inside each head, so only the heads themselves are scored on them.
        self._attention = {axis.tensor for group in neurons.groups if group.kind == "heads" for axis in group.axes}
        self._axes = {group.name: self._scored_axes(group) for group in neurons.free}
        # For each tensor that matters, the group on each of its axes that can move.
        self._movers: dict[str, list[tuple[str, int]]] = {}
        for group in neurons.free:
            for axis in (axis for axis in group.axes if not axis.is_statistic):
                self._movers.setdefault(axis.tensor, []).append((group.name, axis.dim))
        self._reference = {name: reference[name].detach().float() for name in self._movers}
        self._rows = {axis: axis.read(self._reference[axis.tensor]) for axes in self._axes.values() for axis in axes}

    def match(self, other: State, seed: int) -> Match:
        """The better of two descents: from the present order, and from a pass through the layers.

        The first is the published algorithm, and suits models that share a past. From an unrelated order it first
        sees mostly noise, and in a residual net it often settles on that. The second never scores an unmatched axis.
        """
        present = self.descend(self.start(other), seed)
        layered = self._from_the_input(other)
        if all(map(torch.equal, present.permutations.values(), layered.permutations.values())):
            return present
        layered = self.descend(layered, seed)
        scored = [name for name in self._movers if name not in self._attention]
        nearer = self._distance(layered.state, scored) < self._distance(present.state, scored)
        return layered if nearer else present

    def start(self, other: State) -> Match:
        scored = {name: other[name].detach().to(tensor) for name, tensor in self._reference.items()}
        return Match(scored, unchanged(self._neurons))

    def descend(self, match: Match, seed: int, limit: int = MAX_SWEEPS) -> Match:
        """Sweep the groups in random order until a sweep improves nothing; that last one is counted."""
        groups = self._neurons.free
        stale = set(self._axes)
        for sweep in range(limit):
            match.sweeps += 1
            improved = False
            for index in numpy_rng(seed, "weight-matching", sweep).permutation(len(groups)):
                group = groups[index]
                # A group's best order stands until a neighbour moves.
                if group.name in stale:
                    stale.remove(group.name)
                    if self._improve(match, group, self._axes[group.name]):
                        stale.update(*(self._across(axis) for axis in group.axes if not axis.is_statistic))
                        improved = True
            if not improved:
                break
        return match

    def _from_the_input(self, other: State) -> Match:
        """Match each group in the order of the forward pass, on the axes whose other side is already settled."""
        match, waiting = self.start(other), set(self._axes)
        for group in self._neurons.free:
            self._improve(match, group, [axis for axis in self._axes[group.name] if not self._across(axis) & waiting])
            waiting.remove(group.name)
        match.sweeps = 1
        return match

    def _scored_axes(self, group: UnitGroup) -> list[Axis]:
        axes = [axis for axis in group.axes if not axis.is_statistic]
        return [axis for axis in axes if axis.tensor not in self._attention] or axes

    def _across(self, axis: Axis) -> set[str]:
        """The groups on the tensor's other axes."""
        return {name for name, dim in self._movers[axis.tensor] if dim != axis.dim}

    def _improve(self, match: Match, group: UnitGroup, axes: list[Axis]) -> bool:
        similarity = torch.zeros(group.size, group.size, dtype=torch.float64)
        if group.kind == "heads":
            similarity, axes = head_similarity(group, self._reference, match.state), []
        for axis in axes:
            similarity += (self._rows[axis] @ axis.read(match.state[axis.tensor]).T).cpu()
        order = better_order(group, similarity)
        if order is None:
            return False
        state = permute(match.state, self._neurons, {group.name: order})
        # With one group on both sides of a tensor, as in x + Wx, the assignment is only a guess.
        if any(group.name in self._across(axis) for axis in axes):
            tensors = dict.fromkeys(axis.tensor for axis in axes)
            if not self._distance(state, tensors) < self._distance(match.state, tensors):
                return False
        match.state, match.permutations = state, followed_by(match.permutations, {group.name: order})
        return True

    def _distance(self, state: State, tensors: Iterable[str]) -> float:
        """‖A − π(B)‖², which falls as the inner product rises and loses less to rounding."""
        squares: list[Tensor] = [(self._reference[name] - state[name]).square().sum() for name in tensors]
        return sum(map(float, squares))


def unchanged(neurons: Neurons) -> Permutations:
    return {group.name: torch.arange(group.size) for group in neurons.free}


def followed_by(first: Permutations, second: Permutations) -> Permutations:
    """The permutations that do `first` and then `second`."""
    return first | {name: first[name][order] for name, order in second.items()}


def inverse(permutations: Permutations) -> Permutations:
    return {name: order.argsort() for name, order in permutations.items()}


def better_order(group: UnitGroup, similarity: Tensor) -> Tensor | None:
    """The allowed order with the largest Σᵢ similarity[i, order[i]], or None if the present one is as good."""
    scores = similarity.cpu().double().nan_to_num(0, 0, 0).numpy()
    # If no exchange beats the mean of its two units' own scores, no order can gain. Aligned models need no solver.
    halves = scores.diagonal() / 2
    if (scores <= halves + halves[:, None]).all():
        return None
    order = _assign(scores) if group.blocks == 1 else _assign_in_blocks(scores, group)
    moved = np.flatnonzero(order != np.arange(group.size))
    new, old = scores[moved, order[moved]], scores[moved, moved]
    return torch.from_numpy(order).long() if (new - old).sum() > _ROUNDING * np.abs(old).sum() else None


def _assign(scores: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # most of a second to import

    # Centring changes no assignment's rank, and the solver is several times quicker without the common part.
    centred = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True)
    return linear_sum_assignment(centred, maximize=True)[1]


def _assign_in_blocks(scores: np.ndarray, group: UnitGroup) -> np.ndarray:
    """Solve inside every pair of blocks that may meet, then between blocks on those totals, which is exact."""
    width = group.size // group.blocks
    tiles = scores.reshape(group.blocks, width, group.blocks, width).swapaxes(1, 2)
    sources = np.arange(group.blocks)
    if group.blocks_move:
        totals = [[tile[np.arange(width), _assign(tile)].sum() for tile in row] for row in tiles]
        sources = _assign(np.array(totals))
    return np.concatenate([source * width + _assign(tiles[at, source]) for at, source in enumerate(sources)])
