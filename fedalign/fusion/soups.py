"""The greedy soup (Wortsman et al., "Model soups", arXiv 2203.05482)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fedalign.errors import InputError
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batches, reusable, score
from fedalign.fusion.states import State, borrowed, snapshot
from fedalign.training import objective_of


@dataclass(frozen=True)
class Soup:
    """The result of `greedy_soup`: the averaged `state`, and which models went into it."""

    state: State
    kept: list[int]
    """Which of the given states are in it, best first."""
    alone: list[float] = field(default_factory=list)
    """Each state's own validation accuracy."""
    tried: dict[int, float] = field(default_factory=dict)
    """In the order that they were tried: each state, and the validation accuracy of the soup with it added."""


def greedy_soup(
    model: nn.Module,
    states: Sequence[State],
    validation: Batches,
    *,
    calibration: Batches | None = None,
    repair: bool = False,
) -> Soup:
    """Add models to an average from best to worst, keeping each that does not lower its validation accuracy.

    In regression the loss decides, and takes the accuracy's place in the result.

    Args:
        model: The architecture. It is not changed.
        states: The candidates.
        validation: The batches to choose on. Never use the data that you report.
        calibration: As in `merge`, for every average that is tried.
        repair: As in `merge`, for every average that is tried.
    """
    if not states:
        raise InputError("at least one model is needed")
    validation = reusable(validation)
    with borrowed(model, states) as states:
        mixer = Mixer(model, states, calibration, repair)

        def load(members: list[int]) -> nn.Module:
            return mixer.load([(index in members) / len(members) for index in range(len(states))])

        metric, sign = ("accuracy", 1) if objective_of(model).has_accuracy else ("loss", -1)
        scores = [score(load([index]), validation) for index in range(len(states))]
        alone = [getattr(one, metric) for one in scores]
        first, *rest = sorted(range(len(states)), key=lambda index: (-sign * alone[index], scores[index].loss))
        kept, tried = [first], {first: alone[first]}
        for index in rest:
            tried[index] = getattr(score(load([*kept, index]), validation), metric)
            if sign * tried[index] >= sign * tried[kept[-1]]:
                kept.append(index)
        return Soup(snapshot(load(kept)), kept, alone, tried)
