"""Score a model after taking out its class bias and its overconfidence, which label skew causes and averaging cancels.

The fit is bias-corrected temperature scaling: one temperature, and one bias for each class.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.tasks import needs_classes
from fedalign.errors import InputError
from fedalign.fusion.scoring import Batch, Batches, Score, evaluating, logits_of, score_logits
from fedalign.training import Objective, objective_of
from fedalign.training.metrics import Metrics

CalibrationExamples = Batches | Literal["halves"]
"""Batches to fit a calibrator on, or "halves" to fit on each half of the scored examples and score the other."""
PRIOR_SD = 5.0
"""The standard deviation of the zero-mean Gaussian prior on the scale and on each bias."""
_PRECISION = PRIOR_SD**-2
_MAX_STEPS = 100
_MAX_HALVINGS = 40
_MAX_CG_STEPS = 25
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Calibrator:
    """The result of `fit_calibrator`. Called on logits, it gives (logits − `centre`) / `temperature` + `bias`.

    `centre` and `bias` have an entry for each class. They stay apart so that a huge logit cannot round the bias away.
    An infinite temperature means that the logits said nothing about the labels.
    """

    temperature: float
    bias: Tensor
    centre: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        """Calibrated log-probabilities for `logits`, on their device and in their type."""
        given = logits.detach().cpu().double()
        scaled = torch.where(given.isfinite(), (given - self.centre) / self.temperature + self.bias, given)
        return scaled.log_softmax(1).to(logits.dtype).to(logits.device)


def fit_calibrator(logits: Tensor, labels: Tensor) -> Calibrator:
    """Fit the temperature and class biases that minimise the cross-entropy of `logits` against `labels`.

    The logits are standardised first, so models that differ only in temperature and class bias come out the same.
    A weak Gaussian prior keeps the fit finite when a class has no example or every example is right. An example whose
    loss no fit could make finite is left out; if that is all of them, the calibrator changes nothing.

    Args:
        logits: A row for each example and a column for each class. −inf rules a class out.
        labels: Each example's class.

    Examples:
        >>> logits, labels = torch.tensor([[9.0, 0.0]] * 400), torch.tensor([0, 1, 1, 1] * 100)
        >>> fit_calibrator(logits, labels)(logits[:1]).exp().round(decimals=2)
        tensor([[0.2500, 0.7500]])
    """
    if not _are_class_logits(logits, labels):
        raise InputError("calibration needs a row of logits, for 2 or more classes, and one class for each example")
    values, classes = logits.detach().cpu().double().numpy(), labels.cpu().long().numpy()
    count = values.shape[1]
    own = values[np.arange(len(values)), classes.clip(0, count - 1)]
    usable = (classes >= 0) & (classes < count) & np.isfinite(own) & (values < math.inf).all(1)
    if not usable.any():
        return Calibrator(1.0, *torch.zeros(2, count, dtype=torch.float64))
    values = np.ascontiguousarray(values[usable].T)
    possible = np.isfinite(values)
    standard, centre, spread = _standardised(values, possible)
    scale, bias = _fit_scale_and_bias(standard, possible, classes[usable])
    return Calibrator(spread / scale if scale else math.inf, torch.from_numpy(bias), torch.from_numpy(centre))


def calibrated_score(model: nn.Module, batches: Batches, calibration: CalibrationExamples = "halves") -> Score:
    """As `score`, with the logits put through a calibrator that is first fitted to this model.

    Args:
        model: A classifier whose loss is cross-entropy. It is not changed.
        batches: The (inputs, labels) pairs to score on.
        calibration: Held-out batches to fit on, which share no example with `batches`. With "halves", each half of
            `batches` is scored with a calibrator that was fitted on the other half, so they should be shuffled.

    Examples:
        >>> biased = [(torch.tensor([[9.0, 0.0], [9.0, 1.0]]), torch.tensor([0, 1]))]
        >>> calibrated_score(nn.Identity(), biased * 2).accuracy
        1.0
    """
    calibrated = raw_and_calibrated_scores(model, batches, calibration)[1]
    if calibrated is None:
        raise InputError(
            "calibration needs some examples, and a model that gives a row of class logits for each and whose loss "
            "is cross-entropy"
        )
    return calibrated


def raw_and_calibrated_scores(
    model: nn.Module, batches: Batches, calibration: CalibrationExamples | None, metrics: Metrics | None = None
) -> tuple[Score, Score | None]:
    """`score` and `calibrated_score` of `model` from one pass over `batches`. Only the first has any `metrics`.

    The calibrated score is None if there is nothing to fit on, or unless each example has one class and the loss is
    cross-entropy.
    """
    objective = objective_of(model)
    with evaluating(model):
        unread = logits_of(model, batches)
        scored = list(islice(unread, 1))
        # The fit minimises cross-entropy and returns log-probabilities, which any other loss would misread.
        is_cross_entropy = type(objective).loss is Objective.loss
        if calibration is None or not (is_cross_entropy and scored and _are_class_logits(*scored[0])):
            return score_logits(objective, chain(scored, unread), metrics), None
        scored += unread
        raw, (logits, labels) = score_logits(objective, scored, metrics), _joined(scored)
        if isinstance(calibration, str):
            calibrated = _cross_fitted(logits, labels) if len(labels) > 1 else None
        else:
            held_out = list(logits_of(model, calibration))
            calibrated = fit_calibrator(*_joined(held_out))(logits) if held_out else None
        return raw, None if calibrated is None else score_logits(objective, [(calibrated, labels)])


def calibration_examples(
    config: Config, size_of: Callable[[str], int], batches_of: Callable[[str, int, int], Batches]
) -> CalibrationExamples:
    """The examples on which the barriers of `config` calibrate logits. No fit sees an example that it then scores.

    They are the next examples of the scored split, so that a model has memorised them no more than the scored ones.

    Args:
        config: Its `barrier` section chooses the examples.
        size_of: Gives the number of examples in a split.
        batches_of: Gives the batches of a split from a start to a stop.
    """
    settings = config.barrier
    # A stream that is scored on its training set has the same examples in every split.
    if settings.calibration_split not in (None, settings.split) and not config.scores_training_set:
        return batches_of(str(settings.calibration_split), 0, settings.calibration_examples)
    scored = min(settings.examples, size_of(settings.split))
    if size_of(settings.split) - scored < min(settings.calibration_examples, scored / 2):
        return "halves"
    return batches_of(settings.split, scored, scored + settings.calibration_examples)


def check_barrier_splits(config: Config, size_of: Callable[[str], int]) -> None:
    """Refuse a split with no examples, and a calibration on training examples for a score on held-out ones."""
    settings = config.barrier
    for key, split in (("split", settings.split), ("calibration_split", settings.calibration_split)):
        if split and not size_of(split):
            raise InputError(f'barrier.{key} = "{split}" has no examples; set data.validation')
    if settings.calibration_split and not config.data.has_classes:
        raise needs_classes("barrier.calibration_split", config.data)
    if settings.calibration_split == "train" != settings.split and not config.scores_training_set:
        raise InputError(
            'barrier.calibration_split = "train" would calibrate on examples that the models may have memorised, '
            "which makes up barriers; leave it unset"
        )


def _cross_fitted(logits: Tensor, labels: Tensor) -> Tensor:
    """Calibrate each half of `logits` with a fit to the other half."""
    (first, second), (first_labels, second_labels) = logits.tensor_split(2), labels.tensor_split(2)
    return torch.cat([fit_calibrator(second, second_labels)(first), fit_calibrator(first, first_labels)(second)])


def _are_class_logits(logits: Tensor, labels: Tensor) -> bool:
    is_table = isinstance(logits, Tensor) and logits.dim() == 2 and logits.shape[1] > 1
    return is_table and labels.shape == logits.shape[:1] and not labels.is_floating_point()


def _joined(batches: list[Batch]) -> Batch:
    return torch.cat([logits for logits, _ in batches]), torch.cat([labels for _, labels in batches])


def _standardised(logits: np.ndarray, possible: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Classes × examples `logits`, centred both ways and of unit spread; each class's centre; and the spread."""
    # Offsets from a class's largest logit are exactly zero if it is constant, however huge.
    top = np.where(possible.any(1), logits.max(1), 0)
    offsets = np.where(possible, logits - top[:, None], 0)
    unit = float(-offsets.min()) or 1.0
    offsets /= unit
    means = offsets.sum(1) / np.maximum(possible.sum(1), 1)
    centred = (offsets - means[:, None]) * possible
    centred = (centred - centred.sum(0) / possible.sum(0)) * possible
    spread = math.sqrt(np.square(centred).sum() / possible.sum())
    # Below this, the classes differ by rounding alone.
    standard = centred / spread if spread > 1e-12 else np.zeros_like(centred)
    return standard, top + unit * means, unit * spread


def _fit_scale_and_bias(logits: np.ndarray, possible: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The scale, never negative, and the biases that minimise the summed cross-entropy plus the prior's penalty.

    A round makes dozens of fits, so this is Newton's method: SciPy's solvers reach the same optimum in 1.1 to 2.7 times
    as long. Products go through `einsum` and not BLAS, whose sums depend on its thread count.

    Args:
        logits: Classes × examples, finite and of about unit spread.
        possible: False where a class is ruled out for an example.
        labels: Each example's class.
    """
    point = _Problem(logits, possible, labels).solve()
    if point[0] < 0:
        # The problem is convex, so the best scale that is allowed is then zero.
        point = _Problem(np.zeros_like(logits), possible, labels).solve()
    return float(point[0]), point[1:]


class _Problem:
    """The fit of softmax(scale · logits + bias). A point is the scale, followed by the biases."""

    def __init__(self, logits: np.ndarray, possible: np.ndarray, labels: np.ndarray) -> None:
        self._logits, self._ruled_out = logits, None if possible.all() else ~possible
        counts = np.bincount(labels, minlength=len(logits))
        self._observed = np.append(logits[labels, np.arange(len(labels))].sum(), counts)

    def solve(self) -> np.ndarray:
        shares = np.log(self._observed[1:] + 0.5)
        point = np.append(float(self._logits.any()), shares - shares.mean())
        loss, probabilities = self._at(point)
        for _ in range(_MAX_STEPS):
            step, gain = self._newton_step(point, probabilities)
            if gain <= _TOLERANCE * self._logits.shape[1]:
                return point + step
            for halvings in range(_MAX_HALVINGS):
                trial = point + step / 2**halvings
                trial_loss, probabilities = self._at(trial)
                if trial_loss <= loss - 0.1 * gain / 2**halvings:
                    break
            else:
                break
            point, loss = trial, trial_loss
        return point

    def _at(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalised loss, and the probabilities."""
        values = point[0] * self._logits
        values += point[1:, None]
        if self._ruled_out is not None:
            values[self._ruled_out] = -np.inf
        top = values.max(0)
        values -= top
        totals = np.exp(values, out=values).sum(0)
        values /= totals
        return (top + np.log(totals)).sum() + _dot(point, _PRECISION / 2 * point - self._observed), values

    def _newton_step(self, point: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, float]:
        """The step, and the loss's rate of fall along it. Conjugate gradients need no classes × classes matrix."""
        expected = np.einsum("cn,cn->n", probabilities, self._logits)
        deviations, masses = self._logits - expected, probabilities.sum(1)
        weighted = probabilities * deviations
        mixed, curvature = weighted.sum(1), np.einsum("cn,cn->", weighted, deviations)
        diagonal = np.append(curvature, masses) + _PRECISION

        def hessian_times(vector: np.ndarray) -> np.ndarray:
            product, means = diagonal * vector, np.einsum("cn,c->n", probabilities, vector[1:])
            product[0] += _dot(mixed, vector[1:])
            product[1:] += mixed * vector[0] - np.einsum("cn,n->c", probabilities, means)
            return product

        descent = self._observed - np.append(expected.sum(), masses) - _PRECISION * point
        step, residual, direction = np.zeros_like(point), descent, descent / diagonal
        first = norm = _dot(residual, direction)
        for _ in range(_MAX_CG_STEPS):
            if norm <= 1e-4 * first:
                break
            product = hessian_times(direction)
            length = norm / _dot(direction, product)
            step, residual = step + length * direction, residual - length * product
            previous, norm = norm, _dot(residual, residual / diagonal)
            direction = residual / diagonal + norm / previous * direction
        # Moving all the biases together changes only the prior, which is least when they sum to zero.
        step[1:] -= step[1:].mean()
        return step, _dot(descent, step)


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.einsum("i,i->", first, second))
