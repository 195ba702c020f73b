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
        self._model.load_state_dict(combine(self._states, shares))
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
    """The weighted mean of `states`, which should be aligned first. The model is left as it was.

    On `calibration`, which should be training data, BatchNorm is re-estimated and, with `repair`, REPAIR is applied.
    """
    shares = normalised(weights, len(states))
    with borrowed(model, states) as states:
        return snapshot(Mixer(model, states, calibration, repair).load(shares))
