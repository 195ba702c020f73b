"""Turn several models into one that is ready to use."""

from collections.abc import Sequence

from torch import nn

from fedalign.errors import InputError
from fedalign.fusion.batchnorm import reestimate_batchnorm
from fedalign.fusion.repair import Repair
from fedalign.fusion.scoring import Batches, reusable
from fedalign.fusion.states import State, borrowed, combine, normalised, snapshot


class Mixer:
    """Puts mixtures of `states` into a borrowed model: averaged, repaired if asked, with BatchNorm re-estimated."""

    def __init__(self, model: nn.Module, states: Sequence[State], calibration: Batches | None, repair: bool) -> None:
        self._model, self._states = model, states
        self._calibration = None if calibration is None else reusable(calibration)
        self._repair = None
        if repair:
            if self._calibration is None:
                raise InputError("REPAIR measures the units on data: give some training batches as `calibration`")
            self._repair = Repair(model, states, self._calibration)

    def load(self, shares: Sequence[float]) -> nn.Module:
        """`shares` sum to one."""
        return self._finish(combine(self._states, shares), shares)

    def _finish(self, merged: State, shares: Sequence[float]) -> nn.Module:
        """As `load`, for a state that was merged in any way."""
        self._model.load_state_dict(merged)
        if self._repair is not None and sum(share != 0 for share in shares) > 1:
            self._repair.correct(shares)
        if self._calibration is not None:
            reestimate_batchnorm(self._model, self._calibration)
        return self._model


def merge(
    model: nn.Module,
    states: Sequence[State],
    weights: Sequence[float] | None = None,
    *,
    calibration: Batches | None = None,
    repair: bool = False,
) -> State:
    """Average states into one that is ready to use: `average`, then optionally REPAIR and new BatchNorm statistics.

    Args:
        model: The architecture. It is not changed.
        states: The states to average, which should be aligned first.
        weights: A weight for each state, scaled to sum to one. Equal by default.
        calibration: Training batches on which BatchNorm statistics are re-estimated. Without them they are averaged.
        repair: Apply REPAIR, which rescales each unit to the weighted mean of its means and standard deviations in
            `states`. Needs `calibration`.

    Examples:
        >>> import torch
        >>> model, batch = nn.BatchNorm1d(1), (torch.tensor([[1.0], [3.0]]), torch.tensor([0, 0]))
        >>> other = model.state_dict() | {"weight": torch.tensor([5.0])}
        >>> merged = merge(model, [model.state_dict(), other], calibration=[batch])
        >>> merged["weight"], merged["running_mean"]
        (tensor([3.]), tensor([2.]))
    """
    shares = normalised(weights, len(states))
    with borrowed(model, states) as states:
        return snapshot(Mixer(model, states, calibration, repair).load(shares))
