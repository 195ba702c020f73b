"""Average the predictions of models, rather than their weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.fusion.barriers import path_alphas
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batches, evaluating, logits_of
from fedalign.fusion.states import State, borrowed
from fedalign.training import objective_of

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class EnsembleScore:
    """The quality of the mean of `members` probabilities. Confidence is the probability of the answer that it gives.

    In regression it is the mean of their predictions, which has only a loss.
    """

    loss: float
    accuracy: float
    calibration_error: float
    """The mean gap between confidence and accuracy, over 15 equal bins of confidence weighted by their examples."""
    auroc: float
    """The chance that a right answer is more confident than a wrong one. NaN unless there are both."""
    members: int


def ensemble(model: nn.Module, states: Sequence[State], batches: Batches) -> EnsembleScore:
    """Score the mean of the softmax outputs of several models.

    Args:
        model: The architecture. It is not changed.
        states: The members, each used as it is, with its own BatchNorm statistics.
        batches: The (inputs, labels) pairs to score on.
    """
    with borrowed(model, states) as states:
        mixers = (Mixer(model, [state], None, False) for state in states)
        return score_members((mixer.load([1.0]) for mixer in mixers), batches)


def path_ensemble(
    model: nn.Module,
    start: State,
    end: State,
    batches: Batches,
    *,
    points: int = 5,
    calibration: Batches | None = None,
    repair: bool = False,
) -> EnsembleScore:
    """Score the ensemble of `start`, `end` and the models on the straight line between them.

    `model`, `batches`, `points`, `calibration` and `repair` are as in `path_curve`, which visits the same points.
    """
    with borrowed(model, [start, end]) as ends:
        mixer = Mixer(model, ends, calibration, repair)
        return score_members((mixer.load([1 - alpha, alpha]) for alpha in path_alphas(points)), batches)


def score_members(members: Iterable[nn.Module], batches: Batches) -> EnsembleScore:
    """Score the ensemble of `members`. Each is run before the next is drawn, so one module may stand for all."""
    batches = list(batches)  # a loader that shuffles would show each member the examples in another order
    if not batches:
        raise InputError("there are no examples to score the ensemble on")
    members = iter(members)
    if (first := next(members, None)) is None:
        raise InputError("an ensemble needs at least one model")
    objective, count, labels = objective_of(first), 0, torch.empty(0)

    def each_members_logits() -> Iterator[Tensor]:
        nonlocal count, labels
        for member in chain([first], members):
            with evaluating(member):
                rows = [objective.rows(*outputs) for outputs in logits_of(member, batches)]
            logits, labels = (torch.cat(part).cpu() for part in zip(*rows, strict=True))
            count += 1
            yield logits.double()

    mean = objective.mean_logits(each_members_logits())
    loss = float(objective.loss(mean, labels))
    if not objective.has_accuracy:
        return EnsembleScore(loss, math.nan, math.nan, math.nan, count)
    is_multi_label, right = objective.kind == "multilabel", objective.correct(mean, labels).flatten()
    confidence = mean.abs().sigmoid().flatten() if is_multi_label else objective.probabilities(mean).amax(dim=1)
    return EnsembleScore(
        loss, float(right.double().mean()), _calibration_error(confidence, right), _auroc(confidence, right), count
    )


def _calibration_error(confidence: Tensor, right: Tensor) -> float:
    bins = torch.bucketize(confidence, torch.arange(1, CALIBRATION_BINS, dtype=torch.float64) / CALIBRATION_BINS)
    return float(torch.bincount(bins, weights=confidence - right.double()).abs().sum()) / len(right)


def _auroc(confidence: Tensor, right: Tensor) -> float:
    sure, wrong = confidence[right], confidence[~right].sort().values
    if not len(sure) or not len(wrong) or not confidence.isfinite().all():
        return math.nan
    # Counting from both sides gives a tie half a point.
    below = torch.searchsorted(wrong, sure) + torch.searchsorted(wrong, sure, right=True)
    return int(below.sum()) / (2 * len(sure) * len(wrong))
