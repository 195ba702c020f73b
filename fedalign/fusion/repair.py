"""REPAIR (Jordan et al., arXiv 2211.08403): undo the collapse of variance in an averaged network.

Each merged unit's pre-activation gets the mean Σ λᵢ·μᵢ and the deviation Σ λᵢ·σᵢ of its parents'. The correction is
folded into the layer that writes the unit, so the result is a plain state of the same architecture.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedalign.fusion.batchnorm import batch_statistics, without_lone_examples
from fedalign.fusion.scoring import Batches, device_of, example_inputs
from fedalign.fusion.states import State
from fedalign.neurons import Site, Watch, trace

# A unit that varies less than this share of its target is constant, and stretching it would magnify rounding.
_CONSTANT = 1e-4


@dataclass(frozen=True)
class _Moments:
    mean: Tensor
    deviation: Tensor

    @staticmethod
    def of(values: Tensor) -> "_Moments":
        deviation, mean = torch.std_mean(values.float(), dim=[0, *range(2, values.dim())], correction=0)
        return _Moments(mean, deviation)

    @staticmethod
    def mixed(parents: Sequence["_Moments"], shares: Sequence[float]) -> "_Moments":
        return _Moments(
            _weighted([each.mean for each in parents], shares), _weighted([each.deviation for each in parents], shares)
        )

    @staticmethod
    def pooled(batches: Sequence["_Moments"], shares: Sequence[float]) -> "_Moments":
        mean = _weighted([each.mean for each in batches], shares)
        variance = _weighted([each.deviation**2 + (each.mean - mean) ** 2 for each in batches], shares)
        return _Moments(mean, variance.sqrt())

    def correction(self, goal: "_Moments", site: Site) -> tuple[Tensor, Tensor]:
        """The scale and shift that turn these moments into `goal`. A layer with no bias cannot shift."""
        scale = torch.where(self.deviation > _CONSTANT * goal.deviation, goal.deviation / self.deviation, 1.0)
        return scale, goal.mean - scale * self.mean if site.bias else torch.zeros_like(scale)


class Repair:
    """Measures the parents once, to repair any mixture of them. Measuring overwrites the model's weights."""

    def __init__(self, model: nn.Module, parents: Sequence[State], batches: Batches) -> None:
        self._model = model
        batches = list(without_lone_examples(batches))
        self._inputs = [inputs.to(device_of(model)) for inputs, _ in batches]
        examples = sum(map(len, self._inputs))
        self._batch_shares = [len(inputs) / examples for inputs in self._inputs]
        neurons = trace(model, example_inputs(batches).to(device_of(model)))
        sites = [site for group in neurons.groups for site in group.affine]
        self._sites = _correctable(model, sites)
        self._parents = []
        for parent in parents:
            model.load_state_dict(parent)
            self._parents.append(self._measure(None))

    def correct(self, shares: Sequence[float]) -> None:
        """Repair the model, which holds the parents mixed in these shares. BatchNorm is left to be re-estimated."""
        goals = {
            site: [
                _Moments.mixed([parent[site][batch] for parent in self._parents], shares)
                for batch in range(len(self._inputs))
            ]
            for site in self._sites
        }
        tensors = self._model.state_dict()
        for site, seen in self._measure(goals).items():
            parents = [_Moments.pooled(parent[site], self._batch_shares) for parent in self._parents]
            scale, shift = _Moments.pooled(seen, self._batch_shares).correction(_Moments.mixed(parents, shares), site)
            for name, offset in ((site.weight, torch.zeros_like(shift)), (site.bias, shift)):
                if name is not None:
                    rows = tensors[name].narrow(0, site.offset, site.size * site.block).unflatten(0, (site.size, -1))
                    _rescale(rows.unsqueeze(0), scale, offset)

    def _measure(self, goals: dict[Site, list[_Moments]] | None) -> dict[Site, list[_Moments]]:
        """Each site's moments in each batch.

        With `goals`, a site is corrected as soon as it is measured, so one pass measures every layer with those before
        it already repaired. The goals are the parents' on the same batch, which cancels the batch's own noise.
        """
        seen: dict[Site, list[_Moments]] = {site: [] for site in self._sites}

        def see(site: Site, values: Tensor) -> None:
            moments = _Moments.of(values)
            if goals is not None:
                _rescale(values, *moments.correction(goals[site][len(seen[site])], site))
            seen[site].append(moments)

        with batch_statistics(self._model), torch.no_grad():
            for inputs in self._inputs:
                with Watch(self._sites, see):
                    self._model(inputs)
        return seen


def _correctable(model: nn.Module, sites: list[Site]) -> list[Site]:
    """The sites whose weight is used nowhere else, since one correction cannot suit two places."""
    tensors = model.state_dict(keep_vars=True)
    rows = {site: (id(tensors[site.weight]), site.offset) for site in sites if site.weight is not None}
    uses = Counter(rows.values())
    return [site for site, own in rows.items() if uses[own] == 1]


def _weighted(values: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    return torch.stack([share * value for share, value in zip(shares, values, strict=True)]).sum(dim=0)


def _rescale(values: Tensor, scale: Tensor, shift: Tensor) -> None:
    """In place, with the units along dimension 1."""
    shape = (-1, *[1] * (values.dim() - 2))
    values.mul_(scale.view(shape)).add_(shift.view(shape))
