"""The calibrated barrier and units moved, on planted cases and against SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedalign.errors import InputError
from fedalign.fusion import calibrated_score, fit_calibrator, path_curve, units_moved
from fedalign.fusion.calibration import PRIOR_SD
from fedalign.neurons import permute, trace
from fedalign.seeding import torch_rng
from fedalign.training import Objective
from tests.fusion.nets import TEST, TRAIN, Branching, loaded, mlp, trained


def skewed(count=600, classes=5, signal=2.0):
    """Logits that know something of the labels, but are overconfident and biased."""
    generator = torch_rng(0, "logits")
    labels = torch.randint(classes, (count,), generator=generator)
    logits = torch.randn(count, classes, generator=generator) + signal * torch.eye(classes)[labels]
    return (4 * logits + 6 * torch.randn(classes, generator=generator)).double(), labels


def by_scipy(logits, labels, precision):
    values = logits.numpy() - logits.numpy().mean(0)
    values -= values.mean(1, keepdims=True)
    values /= values.std()

    def log_probabilities(point):
        scaled = point[0] * values + point[1:]
        return scaled - logsumexp(scaled, axis=1, keepdims=True)

    def loss(point):
        return precision / 2 * point @ point - log_probabilities(point)[np.arange(len(labels)), labels].sum()

    bounds = [(0, None)] + [(None, None)] * values.shape[1]
    found = minimize(loss, np.zeros(len(bounds)), jac="3-point", bounds=bounds, options={"ftol": 1e-15, "gtol": 1e-9})
    return torch.from_numpy(log_probabilities(found.x))


@pytest.mark.parametrize("case", ["plain", "absent class", "separable", "worse than chance"])
def test_the_fit_is_scipys(case):
    logits, labels = skewed(signal={"separable": 20.0, "worse than chance": -1.0}.get(case, 2.0))
    if case == "absent class":
        logits, labels = logits[labels != 2], labels[labels != 2]
    found = fit_calibrator(logits, labels)(logits)
    torch.testing.assert_close(found, by_scipy(logits, labels, PRIOR_SD**-2), rtol=0, atol=1e-3)


def test_the_prior_costs_next_to_nothing():
    logits, labels = skewed()
    best = cross_entropy(by_scipy(logits, labels, 0), labels).item()
    assert cross_entropy(fit_calibrator(logits, labels)(logits), labels).item() == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("factor", [1e-30, 1e30, 1e300])
def test_the_size_of_the_logits_does_not_matter(factor):
    logits, labels = skewed()
    expected = fit_calibrator(logits, labels)(logits)
    torch.testing.assert_close(fit_calibrator(factor * logits, labels)(factor * logits), expected)


def test_examples_that_cannot_be_fitted_are_left_out_and_still_score_as_wrong():
    logits, labels = skewed()
    logits[0, 0], logits[1, 1], logits[2, labels[2]], labels[3] = math.nan, math.inf, -math.inf, -100
    found = fit_calibrator(logits, labels)(logits)
    assert torch.equal(found[4:], fit_calibrator(logits[4:], labels[4:])(logits[4:]))
    assert found[:2].isnan().all() and found[2, labels[2]] == -math.inf
    broken = [(torch.full((4, 3), math.nan), torch.zeros(4, dtype=torch.long))]
    score = calibrated_score(nn.Identity(), broken, broken)
    assert math.isnan(score.loss) and score.accuracy == 0


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_a_masked_class_leaves_the_others_as_they_were(mask):
    logits, labels = skewed()
    masked = torch.cat([logits, torch.full((len(logits), 1), mask)], dim=1)
    found = fit_calibrator(masked, labels)(masked)[:, :-1]
    torch.testing.assert_close(found.exp(), fit_calibrator(logits, labels)(logits).exp(), rtol=0, atol=0.01)


def test_hundreds_of_classes_reach_the_optimum():
    logits, labels = skewed(500, 300, signal=3.0)
    calibrator = fit_calibrator(logits, labels)
    surplus = calibrator(logits).exp().sum(0) - labels.bincount(minlength=300)
    torch.testing.assert_close(surplus, -calibrator.bias / PRIOR_SD**2, rtol=0, atol=1e-4)
    # Unit noise about a signal of 3, times 4.
    assert calibrator.temperature == pytest.approx(4 / 3, rel=0.3)


def test_without_spare_examples_each_half_is_calibrated_by_the_other():
    logits, labels = skewed(101)
    first = fit_calibrator(logits[51:], labels[51:])(logits[:51])
    second = fit_calibrator(logits[:51], labels[:51])(logits[51:])
    found = calibrated_score(nn.Identity(), list(zip(logits.split(40), labels.split(40), strict=True)))
    assert found.loss == pytest.approx(cross_entropy(torch.cat([first, second]), labels).item())
    assert found.loss > cross_entropy(fit_calibrator(logits, labels)(logits), labels).item()


class OneAgainstRest(Objective):
    def loss(self, logits, labels, reduction="mean"):
        losses = binary_cross_entropy_with_logits(logits, torch.eye(4)[labels], reduction="none").mean(1)
        return losses if reduction == "none" else losses.mean()


def test_only_cross_entropy_is_calibrated():
    model = mlp()
    model.objective = OneAgainstRest()
    assert path_curve(model, trained(0), trained(1), TEST, points=3, calibrate_on=TRAIN).calibrated is None
    with pytest.raises(InputError, match="cross-entropy"):
        calibrated_score(model, TEST, TRAIN)


def test_what_is_not_a_table_of_class_logits_is_refused():
    with pytest.raises(InputError, match="row of logits"):
        fit_calibrator(torch.zeros(4, 3, 2), torch.zeros(4, 2, dtype=torch.long))
    with pytest.raises(InputError, match="some examples"):
        calibrated_score(mlp(), TEST, [])


def test_models_that_differ_in_class_bias_and_temperature_have_no_calibrated_gap():
    state = trained(0)
    start, end = (
        state | {"4.weight": scale * state["4.weight"], "4.bias": scale * state["4.bias"] + torch.tensor(bias)}
        for scale, bias in ((3.0, [40.0, 0, 0, -40]), (0.5, [-20.0, 0, 0, 20]))
    )
    curve = path_curve(mlp(), start, end, TEST, points=5, calibrate_on=iter(TRAIN))
    assert curve.midpoint_loss_gap < -1
    assert curve.loss == path_curve(mlp(), start, end, TEST, points=5).loss
    expected = calibrated_score(loaded(state), TEST, TRAIN)
    assert curve.calibrated.loss == pytest.approx([expected.loss] * 5, abs=1e-5)
    assert curve.calibrated.accuracy == [expected.accuracy] * 5


def test_calibration_does_not_hide_misalignment():
    assert path_curve(mlp(), trained(0), trained(1), TEST, points=3, calibrate_on=TRAIN).calibrated.loss_barrier > 0.1


def test_a_permuted_copy_has_its_known_share_of_units_moved():
    state, model = trained(0), mlp()
    orders = {"0": torch.tensor([1, 2, 0, *range(3, 12)]), "2": torch.tensor([*range(6), *range(11, 5, -1)])}
    found = units_moved(model, state, permute(state, trace(model, TEST[0][0]), orders), batches=TEST)
    assert (found.share, found.by_layer) == (9 / 24, {"0": 3 / 12, "2": 6 / 12})
    assert units_moved(model, state, state, batches=TEST).share == 0


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        (Branching(), {}, "cannot be traced"),
        (nn.Linear(8, 4), {}, "no hidden units"),
        (mlp(width=13), {}, "has 13 units, and at most 12"),
        (mlp(), {"0.bias": torch.full((12,), math.nan)}, "not finite"),
        (mlp(), {"0.bias": torch.full((12,), 1e30)}, "huge"),
    ],
)
def test_units_moved_says_why_it_is_absent(model, changes, reason):
    found = units_moved(model, model.state_dict(), model.state_dict() | changes, batches=TEST, max_width=12)
    assert found.share is None and reason in found.notes[0]
