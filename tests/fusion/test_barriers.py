import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedalign.errors import InputError
from fedalign.fusion import (
    Curve,
    Score,
    average,
    fusion_barrier,
    has_batchnorm,
    interpolate,
    path_curve,
    reestimate_batchnorm,
    score,
)


def softplus(value):
    return math.log1p(math.exp(value))


def test_path_barrier_on_paper():
    """Both ends give the input 1 a margin of 2, through opposite signs: on the path it is 2·(1 − 2α)² − ½."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 2))
    start = {
        "0.weight": torch.tensor([[1.0]]),
        "1.weight": torch.tensor([[2.0], [0.0]]),
        "1.bias": torch.tensor([0.0, 0.5]),
    }
    end = start | {"0.weight": -start["0.weight"], "1.weight": -start["1.weight"]}
    curve = path_curve(model, start, end, iter([(torch.ones(1, 1), torch.tensor([0]))]), points=4)
    assert curve.alphas == [0, 1 / 3, 0.5, 2 / 3, 1]
    assert curve.loss == pytest.approx([softplus(0.5 - 2 * (1 - 2 * alpha) ** 2) for alpha in curve.alphas])
    assert curve.accuracy == [1, 0, 0, 0, 1]
    assert curve.loss_barrier == curve.midpoint_loss_gap == pytest.approx(softplus(0.5) - softplus(-1.5))
    assert (curve.accuracy_barrier, curve.midpoint_accuracy, curve.end_accuracy) == (1, 0, 1)


def test_barriers_are_measured_from_the_chord():
    curve = Curve([0, 0.25, 0.5, 1], [1, 2, 1.5, 3], [0.8, 0.35, 0.6, 0.4])
    assert (curve.loss_barrier, curve.midpoint_loss_gap) == (0.5, -0.5)
    assert curve.accuracy_barrier == pytest.approx(0.5)


def test_degenerate_curves():
    alphas = [0, 0.5, 1]
    assert Curve(alphas, [1, 0, 1], [0, 0.3, 0]).accuracy_barrier == 0
    assert Curve(alphas, [1, math.inf, 1], [1, 0, 1]).loss_barrier == math.inf
    for loss in ([1, math.nan, 1], [math.nan, 1, 1], [1, 1, math.inf]):
        assert math.isnan(Curve(alphas, loss, [1, 1, 1]).loss_barrier)


def test_fusion_barrier_on_paper():
    barrier = fusion_barrier(Score(1.0, 0.6, 9), [Score(4.0, 0.2, 9), Score(2.0, 0.6, 9)], [10, 30])
    assert (barrier.loss, barrier.accuracy) == pytest.approx((1 - 2.5, 1 - 0.6 / 0.5))
    assert fusion_barrier(Score(1, 0, 9), [Score(1, 0, 9)], [1]).accuracy == 0
    assert math.isnan(fusion_barrier(Score(1, 0.5, 9), [Score(1, 0, 9)], [1]).accuracy)


def test_score_weighs_examples_and_keeps_modes():
    model = nn.Sequential(nn.Dropout(0.9), nn.Identity().eval())
    logits, labels = torch.tensor([[1.0, 0], [2, 0], [3, 0]]), torch.tensor([0, 0, 1])
    result = score(model, [(logits[:2], labels[:2]), (logits[2:], labels[2:])])
    assert result == Score(pytest.approx((softplus(-1) + softplus(-2) + softplus(3)) / 3), 2 / 3, 3)
    assert [layer.training for layer in model] == [True, False]
    assert score(model, [(logits * math.nan, labels)]).accuracy == 0
    with pytest.raises(InputError, match="no examples"):
        score(model, [])


@given(st.floats(0, 1))
def test_interpolation_keeps_shared_entries_and_integers(alpha):
    start = {"w": torch.tensor([0.1, -math.inf, 1.0]), "n": torch.tensor(2**40 + 1)}
    end = {"w": torch.tensor([0.1, -math.inf, 3.0]), "n": torch.tensor(2**40 + 1)}
    point = interpolate(start, end, alpha)
    assert torch.equal(point["w"][:2], start["w"][:2])
    assert float(point["w"][2]) == pytest.approx(1 + 2 * alpha)
    assert point["n"].item() == 2**40 + 1


def test_average_weighs_and_checks():
    states = [{"w": torch.tensor([value])} for value in (1.0, 2.0, 6.0)]
    assert average(states, [2, 1, 1])["w"].item() == 2.5
    for weights in ([1, 1], [1, -1, 1], [0, 0, 0], [1, 1, math.nan]):
        with pytest.raises(InputError, match="weights"):
            average(states, weights)
    with pytest.raises(InputError, match=r"'w' has shape \(1,\) .* \(3,\)"):
        average([states[0], {"w": torch.zeros(3)}])


@pytest.mark.parametrize("sizes", [[9], [8, 1], [1, 8], [1] * 9, [6, 3]])
def test_reestimation_ignores_dropout_and_old_statistics(sizes):
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(2, momentum=0.3))
    model[1].running_mean.fill_(math.nan)
    inputs = torch.arange(18.0).reshape(9, 2) ** 2
    reestimate_batchnorm(model, [(part, torch.zeros(len(part))) for part in inputs.split(sizes)])
    variance = (6 * inputs[:6].var(0) + 3 * inputs[6:].var(0)) / 9 if sizes == [6, 3] else inputs.var(0)
    torch.testing.assert_close(model[1].running_mean, inputs.mean(0))
    torch.testing.assert_close(model[1].running_var, variance)
    assert model[1].momentum == 0.3 and model[0].training and not model[1]._forward_pre_hooks


def test_a_loader_of_single_examples_does_not_become_one_huge_batch():
    model, sizes = nn.BatchNorm1d(1), []
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    reestimate_batchnorm(model, [(torch.tensor([[float(value)]]), torch.zeros(1)) for value in range(257)])
    assert sizes == [128, 129] and model.running_mean.item() == pytest.approx(128)


def test_reestimation_needs_two_examples_and_statistics():
    with pytest.raises(InputError, match="at least 2"):
        reestimate_batchnorm(nn.BatchNorm1d(2), [(torch.ones(1, 2), None)])
    assert has_batchnorm(nn.BatchNorm2d(2))
    assert not has_batchnorm(nn.BatchNorm2d(2, track_running_stats=False))


def test_path_reestimates_the_ends_and_leaves_the_model_alone():
    torch.manual_seed(0)
    model, other = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    batches = [(torch.randn(20, 3) + 5, torch.randint(4, (20,)))]
    before = score(model, batches)
    curve = path_curve(model, model.state_dict(), other.state_dict(), batches, points=3, calibration=batches)
    assert score(model, batches) == before
    middle = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    middle.load_state_dict({name: (value + other.state_dict()[name]) / 2 for name, value in model.state_dict().items()})
    for point, loss in zip((model, middle, other), curve.loss, strict=True):
        torch.optim.swa_utils.update_bn(batches, point)
        assert loss == pytest.approx(score(point, batches).loss)
