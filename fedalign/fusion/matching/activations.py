"""Activation matching (Li et al., arXiv 1511.07543): pair the units whose values are most correlated."""

import torch
from torch import Tensor, nn

from fedalign.fusion.matching.weights import WeightMatcher, better_order, unchanged
from fedalign.fusion.scoring import Batches, device_of
from fedalign.fusion.states import State
from fedalign.neurons import Neurons, Permutations, Site, Watch, permute
from fedalign.neurons.watching import in_mode


class _Correlation:
    """Pearson's correlation between two sets of units, gathered batch by batch."""

    def __init__(self) -> None:
        self._count = 0
        self._origin: Tensor | None = None
        self._sums = self._squares = self._products = torch.zeros((), dtype=torch.float64)

    def add(self, first: Tensor, second: Tensor) -> None:
        """Each argument has a row for each unit."""
        both = torch.stack([first, second])
        # Measured from the first batch's mean, a large mean cannot swamp a small variance in float32.
        if self._origin is None:
            self._origin = both.mean(dim=2, keepdim=True)
        both -= self._origin
        self._count += both.shape[2]
        self._sums = self._sums + both.sum(dim=2).cpu().double()
        self._squares = self._squares + both.square().sum(dim=2).cpu().double()
        self._products = self._products + (both[0] @ both[1].T).cpu().double()

    def matrix(self) -> Tensor:
        """A unit that never varies is correlated with none."""
        means = self._sums / self._count
        deviations = (self._squares / self._count - means.square()).clamp_min(0).sqrt()
        covariance = self._products / self._count - torch.outer(*means)
        return covariance / torch.outer(*deviations).clamp_min(1e-12)


def match_activations(
    model: nn.Module, neurons: Neurons, reference: State, other: State, batches: Batches
) -> Permutations:
    """Pair the units of `other` and `reference` whose values on `batches` are most correlated.

    A group that is seen at several places, as a residual stream is, sums the correlations of those places.
    Attention heads, and units whose values cannot be seen, are then matched on their weights.
    """
    sites = {group.name: () if group.kind == "heads" else group.post or group.affine for group in neurons.free}
    correlations = {site: _Correlation() for places in sites.values() for site in places}
    held: dict[Site, Tensor] = {}

    def see(site: Site, values: Tensor) -> None:
        rows = values.movedim(1, 0).to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(1)
        if site in held:
            correlations[site].add(held.pop(site), rows)
        else:
            held[site] = rows

    with in_mode(model, training=False), torch.no_grad():
        for inputs, _ in batches:
            for state in (reference, other):
                model.load_state_dict(state)
                with Watch(correlations, see):
                    model(inputs.to(device_of(model)))
    permutations = unchanged(neurons)
    for group in neurons.free:
        matrices = [correlations[site].matrix() for site in sites[group.name]]
        if matrices and (order := better_order(group, torch.stack(matrices).sum(dim=0))) is not None:
            permutations[group.name] = order
    if unseen := tuple(group for group in neurons.free if not sites[group.name]):
        matcher = WeightMatcher(Neurons(unseen, ()), reference)
        permutations |= matcher.match(permute(other, neurons, permutations), seed=0).permutations
    return permutations
