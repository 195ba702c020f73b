import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedalign.config.model import MODELS
from fedalign.config.plasticity import DiagnosticsSettings
from fedalign.diagnostics import curvature, diagnose, measuring
from fedalign.diagnostics.curvature import gradient_gram
from fedalign.neurons import trace
from tests.neurons.nets import Net, built_in, images

INPUTS, LABELS = images(150, (6,)), torch.arange(150) % 3


def tiny():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3))


def plain_rank(matrix):
    values = np.linalg.svd(matrix.detach().double().numpy(), compute_uv=False)
    return next(count for count in range(len(values) + 1) if values[:count].sum() >= 0.99 * values.sum())


def per_example_gradients(model):
    rows = []
    for example, label in zip(INPUTS, LABELS, strict=True):
        model.zero_grad()
        F.cross_entropy(model(example), label).backward()
        rows.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.stack(rows)


@pytest.mark.parametrize(("values", "rank"), [([1, 98, 0.5, 0.5], 2), ([1, 1, 1], 3), ([0, 0], 0), ([1, 1000], 1)])
def test_effective_rank_on_paper(values, rank):
    assert measuring.effective_rank(torch.tensor(values)) == rank


def test_curvature_rank_agrees_with_autograds_hessian_of_the_last_two_layers(monkeypatch):
    monkeypatch.setattr(curvature, "_BATCH", 100)
    model = tiny()
    hidden, last_two = model[:2](INPUTS).detach(), list(model[2:].parameters())

    def loss(flat):
        first, first_bias, second, second_bias = flat.split([20, 4, 12, 3])
        return F.cross_entropy(
            (hidden @ first.view(4, 5).T + first_bias).relu() @ second.view(3, 4).T + second_bias, LABELS
        )

    expected = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(last_two).detach())
    torch.testing.assert_close(curvature.hessian(model, trace(model, INPUTS).layers[-2:], INPUTS, LABELS), expected)
    figures = diagnose(model, INPUTS, LABELS, DiagnosticsSettings())
    assert 1 < figures["curvature_rank"] == plain_rank(expected) < 39
    assert figures["curvature_rank_share"] == figures["curvature_rank"] / 39


@pytest.mark.parametrize(
    ("layers", "short_way"),
    [
        (lambda: [nn.Linear(6, 3)], True),
        (lambda: [nn.Linear(6, 4, bias=False), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3)], True),
        (lambda: [nn.Linear(6, 4), nn.ReLU(inplace=True), nn.Linear(4, 3, bias=False)], True),
        (lambda: [nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3)], False),
        (lambda: [nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3)], False),
    ],
)
def test_the_hessian_is_exact_the_short_way_and_the_long(layers, short_way, monkeypatch):
    torch.manual_seed(0)
    model, passes = nn.Sequential(*layers()).eval(), []
    last = trace(model, INPUTS).layers[-2:]
    given = {name: model.get_parameter(name).detach() for layer in last for name in layer.parameters}

    def loss(flat):
        parts = flat.split([tensor.numel() for tensor in given.values()])
        weights = {name: part.view_as(given[name]) for name, part in zip(given, parts, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, weights, INPUTS), LABELS)

    gradient = curvature.gradient
    monkeypatch.setattr(curvature, "gradient", lambda *args, **options: passes.append(1) or gradient(*args, **options))
    expected = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(given.values()))
    torch.testing.assert_close(curvature.hessian(model, last, INPUTS, LABELS), expected)
    assert (len(passes) == 2) == short_way


def test_norms_and_the_other_ranks():
    model = tiny()
    figures, gradients = diagnose(model, INPUTS, LABELS, DiagnosticsSettings()), per_example_gradients(model)
    assert figures["weight_norm"] == pytest.approx(nn.utils.parameters_to_vector(model.parameters()).norm().item())
    assert figures["gradient_norm"] == pytest.approx(gradients.mean(0).norm().item(), rel=1e-5)
    assert figures["feature_rank"] == plain_rank(model[:4](INPUTS)) == 4 * figures["feature_rank_share"]
    assert figures["fisher_rank"] == plain_rank(gradients.T @ gradients)
    assert figures["fisher_rank_share"] == figures["fisher_rank"] / 74


def test_a_sketch_keeps_the_gram_matrix(monkeypatch):
    monkeypatch.setattr("fedalign.diagnostics.curvature.SKETCH_LENGTH", 4_096)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))
    sketched, gradients = (
        gradient_gram(model, list(model.parameters()), INPUTS, LABELS),
        per_example_gradients(model),
    )
    exact = gradients @ gradients.T
    assert 1e-4 < (sketched - exact).norm() / exact.norm() < 0.1
    assert plain_rank(sketched) == pytest.approx(plain_rank(exact), rel=0.05)


def test_dead_and_dormant_shares():
    model = tiny()
    with torch.no_grad():
        model[0].weight.zero_(), model[2].weight.zero_()
        model[0].bias.copy_(torch.tensor([-1, 0.01, 1, 1, 1])), model[2].bias.copy_(torch.tensor([-1, -1, 1, 1]))
    figures = diagnose(model, INPUTS, LABELS, DiagnosticsSettings(ranks=[]))
    assert (figures["dead"], figures["dead_by_layer"]) == (3 / 9, {"0": 0.2, "2": 0.5})
    assert (figures["dormant"], figures["dormant_by_layer"]) == (4 / 9, {"0": 0.4, "2": 0.5})
    assert not any("rank" in name for name in figures)


@pytest.mark.parametrize("name", MODELS)
def test_every_built_in_model_is_measured_and_left_alone(name):
    model = built_in(name, norm="batch", dropout=0.5)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    generator, settings = torch.get_rng_state(), DiagnosticsSettings(ranks=["feature", "fisher"], examples=3)
    figures = diagnose(model, images(5), torch.arange(5), settings)
    assert 1 <= figures["fisher_rank"] <= 3 and 1 <= figures["feature_rank"] <= 3 and json.dumps(figures)
    assert model.training and all(one.grad is None and one.requires_grad for one in model.parameters())
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


def test_what_cannot_be_measured_is_left_out_with_the_reason():
    settings = DiagnosticsSettings(examples=4)
    with pytest.warns(UserWarning, match="0 and 2 have 2,003 parameters, and the limit is 2,000"):
        figures = diagnose(nn.Sequential(nn.Linear(6, 200), nn.ReLU(), nn.Linear(200, 3)), INPUTS, LABELS, settings)
    assert "curvature_rank" not in figures and "fisher_rank" in figures
    with pytest.warns(UserWarning, match="Net cannot be traced"):
        figures = diagnose(Net(lambda m, x: m.a(x) if x.any() else x, a=tiny()), INPUTS, LABELS, settings)
    assert set(figures) == {"weight_norm", "gradient_norm", "fisher_rank", "fisher_rank_share"}
    assert not any("rank" in name for name in diagnose(tiny(), INPUTS * torch.nan, LABELS, settings))
