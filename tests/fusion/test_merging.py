import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedalign.errors import DivergedError, InputError
from fedalign.fusion import (
    align,
    average,
    ensemble,
    greedy_soup,
    interpolate,
    layer_barriers,
    loss_plane,
    merge,
    path_curve,
    path_ensemble,
    score,
    star_ensemble,
    train_star,
)
from fedalign.fusion.states import snapshot
from fedalign.seeding import numpy_rng, seeded_globals, torch_rng
from fedalign.training.objectives import SquaredError
from tests.fusion.nets import TEST, TRAIN, assert_same, loaded, mlp, trained

INPUTS = torch.cat([inputs for inputs, _ in TRAIN])
ONE_BATCH = [(INPUTS, torch.cat([labels for _, labels in TRAIN]))]


def moments(model, state, inputs):
    """The mean and deviation of every ReLU's input."""
    model.load_state_dict(state)
    model.eval()
    values = [model[:at](inputs).detach() for at, layer in enumerate(model) if isinstance(layer, nn.ReLU)]
    rows = [each.transpose(0, 1).flatten(1) for each in values]
    return torch.cat([torch.stack([each.mean(1), each.std(1, correction=0)]) for each in rows], dim=1)


@pytest.mark.parametrize(("batches", "tolerance"), [(ONE_BATCH, 1e-4), (TRAIN, 0.05)])
def test_repair_gives_each_unit_its_parents_moments(batches, tolerance):
    model, parents = mlp(depth=4), [trained(seed, depth=4) for seed in range(3)]
    goal = sum(share * moments(model, state, INPUTS) for share, state in zip((0.5, 0.25, 0.25), parents, strict=True))
    plain, repaired = (merge(model, parents, [2, 1, 1], calibration=batches, repair=each) for each in (False, True))
    assert ((moments(model, repaired, INPUTS) - goal).abs() / goal[1]).max() < tolerance
    assert ((moments(model, plain, INPUTS) - goal).abs() / goal[1]).max() > 0.5


def test_repair_of_channels_with_and_without_normalisation():
    def make(seed):
        with seeded_globals(seed):
            first = [nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True)]
            return nn.Sequential(*first, nn.Flatten(), nn.Linear(16, 3))

    images = torch.randn(40, 2, 6, 6, generator=torch_rng(0)) + 1
    parents = [snapshot(make(seed)) for seed in range(2)]
    state = merge(make(2), parents, calibration=[(images, torch.zeros(40))], repair=True)
    goal = sum(moments(make(2), parent, images) for parent in parents) / 2
    torch.testing.assert_close(moments(make(2), state, images), goal, atol=1e-4, rtol=0)


def test_repair_with_batchnorm_restores_the_variance():
    model, parents = mlp(norm=True), [trained(seed, norm=True) for seed in range(2)]
    state = merge(model, parents, calibration=ONE_BATCH, repair=True)
    means, scales = (
        sum(torch.cat([parent[f"1.{name}"], parent[f"4.{name}"]]) for parent in parents) / 2
        for name in ("bias", "weight")
    )
    torch.testing.assert_close(moments(model, state, INPUTS), torch.stack([means, scales]), atol=0.01, rtol=0)


def test_repair_keeps_the_ends_and_a_model_merged_with_itself():
    model, start = mlp(depth=4), trained(0, depth=4)
    end = align(model, start, trained(1, depth=4), batches=TRAIN).state
    plain, repaired = (
        path_curve(model, start, end, TEST, points=3, calibration=TRAIN, repair=each) for each in (False, True)
    )
    assert plain.loss[::2] == repaired.loss[::2] and repaired.loss[1] != plain.loss[1]
    constant = start | {"0.weight": start["0.weight"] * (torch.arange(12) > 0)[:, None]}
    torch.testing.assert_close(merge(model, [constant] * 2, calibration=TRAIN, repair=True), constant)
    with pytest.raises(InputError, match="calibration"):
        merge(model, [start, end], repair=True)


def threshold(value):
    """A classifier that answers 1 above `value`."""
    return {"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([0.0, -value])}


def test_greedy_soup_on_paper():
    """The true threshold is 0. From −2, adding 3 gives ½ and helps; adding 9 then gives 3⅓ and does not."""
    inputs = torch.arange(-9.75, 10, 0.5)[:, None]
    states = [threshold(value) for value in (9.0, -2.0, 3.0)]
    soup = greedy_soup(nn.Linear(1, 2), states, iter([(inputs, (inputs[:, 0] > 0).long())]))
    assert soup.kept == [1, 2]
    assert_same(soup.state, threshold(0.5))


def test_a_regressions_soup_goes_by_the_loss():
    """The true slope is 0. From −2, adding 3 gives ½ and helps; adding 9 then gives 3⅓ and does not."""
    model = nn.Linear(1, 1, bias=False)
    model.objective = SquaredError()
    states = [{"weight": torch.tensor([[slope]])} for slope in (9.0, -2.0, 3.0)]
    soup = greedy_soup(model, states, [(torch.ones(2, 1), torch.zeros(2))])
    assert (soup.kept, soup.alone, soup.state["weight"].item()) == ([1, 2], [81, 4, 9], 0.5)


def test_ensemble_figures_on_paper():
    confidence, labels = torch.tensor([0.9, 0.9, 0.7, 0.55]), torch.tensor([0, 1, 0, 1])
    logits = torch.stack([confidence, 1 - confidence], dim=1).log()
    result = ensemble(nn.Identity(), [{}], [(logits, labels)])
    assert result.accuracy == 0.5
    assert result.loss == pytest.approx(-math.log(0.9 * 0.1 * 0.7 * 0.45) / 4)
    assert result.calibration_error == pytest.approx((2 * 0.4 + 0.3 + 0.55) / 4)
    assert result.auroc == (0.5 + 1 + 0 + 1) / 4
    assert math.isnan(ensemble(nn.Identity(), [{}], [(logits, labels * 0)]).auroc)


def mean_softmax_loss(states):
    inputs, labels = TEST[0]
    probabilities = torch.stack([loaded(state)(inputs).detach().softmax(1) for state in states]).mean(0)
    return pytest.approx(float(functional.nll_loss(probabilities.log(), labels)), rel=1e-4)


def test_ensembles_average_softmax_outputs_even_from_a_shuffling_loader():
    ends = [trained(0), trained(1)]
    loader = torch.utils.data.DataLoader(list(zip(*TEST[0], strict=True)), batch_size=100, shuffle=True)
    assert ensemble(mlp(), ends, loader).loss == mean_softmax_loss(ends)
    assert path_ensemble(mlp(), *ends, TEST, points=3).loss == mean_softmax_loss([*ends, average(ends)])
    rng = numpy_rng(7, "star", "average")
    drawn = [interpolate(trained(2), ends[rng.integers(2)], rng.random()) for _ in range(5)]
    assert star_ensemble(mlp(), trained(2), ends, TEST, samples=5, seed=7).loss == mean_softmax_loss(drawn)


@pytest.mark.parametrize("own_loss", [0, 0.5])
def test_starlight_follows_autograd_through_the_interpolation(own_loss):
    star, sources = mlp(9), [trained(0), trained(1)]
    plain = copy.deepcopy(star)
    train_star(star, sources, TRAIN, torch.optim.SGD(star.parameters(), 0.5), epochs=2, own_loss=own_loss, seed=3)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for epoch in (1, 2):
        sources = [align(mlp(), plain.state_dict(), source, batches=TRAIN, seed=3).state for source in sources]
        rng = numpy_rng(3, "star", "draws", epoch)
        for inputs, labels in TRAIN:
            source, t = sources[rng.integers(2)], rng.random()
            point = {name: (1 - t) * tensor + t * source[name] for name, tensor in plain.named_parameters()}
            loss = functional.cross_entropy(torch.func.functional_call(plain, point, inputs), labels)
            optimizer.zero_grad()
            (loss + own_loss * functional.cross_entropy(plain(inputs), labels)).backward()
            optimizer.step()
    torch.testing.assert_close(star.state_dict(), plain.state_dict())


def test_a_star_with_batchnorm_ends_with_its_own_statistics():
    star = mlp(9, norm=True)
    matched = train_star(star, [trained(0, norm=True)], iter(TRAIN), torch.optim.SGD(star.parameters(), 0.1), epochs=2)
    torch.testing.assert_close(star[1].running_mean, star[0](INPUTS).mean(0))
    assert align(star, star.state_dict(), matched[0], batches=TRAIN).sweeps == 1


def test_a_diverging_star_says_so():
    star = mlp(9)
    with pytest.raises(DivergedError, match="epoch 1"):
        train_star(star, [trained(0)], TRAIN, torch.optim.SGD(star.parameters(), 1e30), epochs=3)


def test_layer_barriers_blame_the_layer_that_differs():
    start = trained(0, norm=True)
    end = start | {name: trained(1, norm=True)[name] for name in ("3.weight", "4.bias")}
    barriers = layer_barriers(mlp(norm=True), start, end, TEST, calibration=TRAIN)
    whole = path_curve(mlp(norm=True), start, end, TEST, points=3, calibration=TRAIN).midpoint_loss_gap
    assert barriers == {"0": 0, "3": pytest.approx(whole), "6": 0}


def test_a_normalisation_belongs_to_the_layer_that_it_follows_in_the_forward_pass():
    class DeclaredByKind(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head, self.norm = nn.Linear(8, 6), nn.Linear(6, 4), nn.LayerNorm(6)

        def forward(self, inputs):
            return self.head(self.norm(self.hidden(inputs)).relu())

    with seeded_globals(0):
        model = DeclaredByKind()
    start = snapshot(model)
    end = start | {"norm.weight": -5 * start["norm.weight"]}
    whole = path_curve(model, start, end, TEST, points=3).midpoint_loss_gap
    assert whole != 0
    assert layer_barriers(model, start, end, TEST) == {"hidden": pytest.approx(whole), "head": 0}


@given(st.floats(-3, 3), st.floats(0.5, 3))
def test_the_plane_has_true_distances(across, height):
    model, batches = nn.Linear(1, 2, bias=False), [(torch.ones(1, 1), torch.tensor([0]))]
    states = [{"weight": torch.tensor([[x], [y]])} for x, y in ((0.0, 0.0), (2.0, 0.0), (across, height))]
    plane = loss_plane(model, states, batches, points=3)
    assert plane.corners[2] == pytest.approx((across, height), abs=1e-5)
    for y, row in zip(plane.y, plane.loss, strict=True):
        assert row == pytest.approx([math.log1p(math.exp(y - x)) for x in plane.x], abs=1e-4)


def test_models_on_a_line_have_no_plane():
    start, end = trained(0), trained(1)
    for states in ([start, end, end], [start, start, end], [start] * 3, [start, end, average([start, end])]):
        assert loss_plane(mlp(), states, TEST) is None


def test_merging_leaves_the_model_alone():
    model = loaded(trained(0, norm=True), norm=True)
    before = score(model, TEST)
    merge(model, [model.state_dict(), trained(1, norm=True)], calibration=TRAIN, repair=True)
    assert score(model, TEST) == before


def test_a_regression_ensemble_averages_predictions():
    model = torch.nn.Linear(1, 1, bias=False)
    model.objective = SquaredError()
    states = [{"weight": torch.tensor([[weight]])} for weight in (1.0, 3.0)]
    assert ensemble(model, states, [(torch.tensor([[1.0], [2.0]]), torch.tensor([2.0, 6.0]))]).loss == 2
