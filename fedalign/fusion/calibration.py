"""Score a model after taking out its class bias and its overconfidence, which label skew causes and averaging cancels.

The fit is bias-corrected temperature scaling: one temperature, and one bias for each class.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor, nn

from fedalign.config.schema import BarrierSettings
from fedalign.errors import InputError
from fedalign.fusion.scoring import Batch, Batches, Score, evaluating, logits_of, score_logits
from fedalign.fusion.softmax_fit import fit_scale_and_bias
from fedalign.training import objective_of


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
    scale, bias = fit_scale_and_bias(standard, possible, classes[usable])
    return Calibrator(spread / scale if scale else math.inf, torch.from_numpy(bias), torch.from_numpy(centre))


def calibrated_score(model: nn.Module, batches: Batches, calibration: Batches) -> Score:
    """As `score`, with the logits put through a calibrator that is first fitted to this model.

    Args:
        model: A classifier. It is not changed.
        batches: The (inputs, labels) pairs to score on.
        calibration: Batches to fit on. They should share no example with `batches`, and not be memorised.

    Examples:
        >>> biased = [(torch.tensor([[9.0, 0.0], [9.0, 1.0]]), torch.tensor([0, 1]))]
        >>> calibrated_score(nn.Identity(), biased, calibration=biased).accuracy
        1.0
    """
    calibrated = raw_and_calibrated_scores(model, batches, calibration)[1]
    if calibrated is None:
        raise InputError("calibration needs some examples, and a model that gives a row of class logits for each")
    return calibrated


def raw_and_calibrated_scores(
    model: nn.Module, batches: Batches, calibration: Batches | None
) -> tuple[Score, Score | None]:
    """`score` and `calibrated_score` of `model` from one pass over `batches`.

    The second is None if `calibration` has no examples, or the model gives no row of class logits for each.
    """
    objective = objective_of(model)
    with evaluating(model):
        if calibration is None:
            return score_logits(objective, logits_of(model, batches)), None
        unread = logits_of(model, batches)
        scored = list(islice(unread, 1))
        if not scored or not _are_class_logits(*scored[0]):
            return score_logits(objective, chain(scored, unread)), None
        scored += unread
        raw, fitted = score_logits(objective, scored), list(logits_of(model, calibration))
        if not fitted:
            return raw, None
        calibrator, (logits, labels) = fit_calibrator(*_joined(fitted)), _joined(scored)
        return raw, score_logits(objective, [(calibrator(logits), labels)])


def calibration_span(settings: BarrierSettings) -> tuple[int, int]:
    """The start and stop of the examples to fit on, in `settings.calibration_split`: after any that are scored."""
    start = settings.examples if settings.split == settings.calibration_split else 0
    return start, start + settings.calibration_examples


def _check_splits(settings: BarrierSettings, size_of: Callable[[str], int]) -> None:
    """Refuse a split with no examples to score, or a held-out one that leaves none to fit on."""
    if not size_of(settings.split):
        raise InputError(f'barrier.split = "{settings.split}" has no examples; set data.validation')
    split = settings.calibration_split
    if split != "train" and (size := size_of(split)) <= calibration_span(settings)[0]:
        cause = f"barrier.examples scores all {size:,} of them" if size else "set data.validation"
        raise InputError(f'barrier.calibration_split = "{split}" leaves no examples to fit on; {cause}')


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
