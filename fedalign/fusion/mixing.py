"""Average several models into one that is ready to use: all of them, or a greedy soup of those that help."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fedalign.errors import InputError
from fedalign.fusion.batchnorm import reestimate_batchnorm
from fedalign.fusion.repair import Repair
from fedalign.fusion.scoring import Batches, reusable, score
from fedalign.fusion.states import State, borrowed, combine, normalised, snapshot
from fedalign.training import objective_of
from fedalign.training.metrics import Metrics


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
        """Put the mixture with these `shares`, which sum to one, into the model, and return the model."""
        return self.finish(combine(self._states, shares), shares)

    def finish(self, merged: State, shares: Sequence[float]) -> nn.Module:
        """Put the `merged` state into the model, repair it and re-estimate BatchNorm as `load` does."""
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

    REPAIR (Jordan et al., arXiv 2211.08403) is folded into the weights. So a layer with no bias gets only the
    deviation, and each branch of a residual sum is corrected on its own. The classifier, transposed convolutions and
    layers that are used twice stay as averaged.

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


@dataclass(frozen=True)
class Soup:
    """The result of `greedy_soup`: the averaged `state`, and which models went into it."""

    state: State
    kept: list[int]
    """Which of the given states are in it, best first."""
    alone: list[float] = field(default_factory=list)
    """Each state's own validation score."""
    tried: dict[int, float] = field(default_factory=dict)
    """In the order that they were tried: each state, and the validation score of the soup with it added."""


def greedy_soup(
    model: nn.Module,
    states: Sequence[State],
    validation: Batches,
    *,
    calibration: Batches | None = None,
    repair: bool = False,
    by: str | None = None,
    metrics: Metrics | None = None,
) -> Soup:
    """Add models to an average from best to worst, keeping each that does not worsen its validation score.

    See Wortsman et al., arXiv 2203.05482.

    Args:
        model: The architecture. It is not changed.
        states: The candidates.
        validation: The batches to choose on. Never use the data that you report.
        calibration: As in `merge`, for every average that is tried.
        repair: As in `merge`, for every average that is tried.
        by: The score that decides: "accuracy", "loss", or one of `metrics`. By default the accuracy, if there is one.
        metrics: Holds the metric that `by` names.
    """
    if not states:
        raise InputError("at least one model is needed")
    validation = reusable(validation)
    with borrowed(model, states) as states:
        mixer = Mixer(model, states, calibration, repair)

        def load(members: list[int]) -> nn.Module:
            return mixer.load([(index in members) / len(members) for index in range(len(states))])

        by = by or ("accuracy" if objective_of(model).has_accuracy else "loss")
        chosen = metrics.chosen if metrics else {}
        if by not in (*chosen, "accuracy", "loss"):
            raise InputError(f'a soup goes by "accuracy", "loss" or one of its `metrics`, not by {by!r}')
        sign = -1 if by == "loss" or (by in chosen and chosen[by].higher_is_better is False) else 1
        scores = [score(load([index]), validation, metrics) for index in range(len(states))]
        alone = [one.figures[by] for one in scores]
        first, *rest = sorted(range(len(states)), key=lambda index: (-sign * alone[index], scores[index].loss))
        kept, tried = [first], {first: alone[first]}
        for index in rest:
            tried[index] = score(load([*kept, index]), validation, metrics).figures[by]
            if sign * tried[index] >= sign * tried[kept[-1]]:
                kept.append(index)
        return Soup(snapshot(load(kept)), kept, alone, tried)
