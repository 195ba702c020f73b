import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError, RunError
from fedalign.fusion import align, align_many, average, path_curve
from fedalign.fusion.matching.weights import better_order
from fedalign.fusion.states import snapshot
from fedalign.models import build_model
from fedalign.neurons import UnitGroup, permute, random_permutations, trace
from fedalign.seeding import seeded_globals, torch_rng
from tests.fusion.nets import TEST, TRAIN, Branching, assert_same, loaded, mlp, trained

IMAGES = [(torch.randn(24, 3, 16, 16, generator=torch_rng(0)), torch.arange(24) % 4)]


def built(seed=0, **settings):
    with seeded_globals(seed):
        return build_model(ModelSettings(**settings), (3, 16, 16), 4)


def shuffled(model, state, inputs, seed=0):
    neurons = trace(model, inputs)
    return permute(state, neurons, random_permutations(neurons, torch_rng(seed)))


def distance(first, second):
    return sum(float((first[name] - second[name]).square().sum()) for name in first)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "mlp", "width": 16, "depth": 6},
        {"name": "mlp", "width": 8, "activation": "crelu", "norm": "layer"},
        {"name": "lenet"},
        {"name": "vgg11", "width": 4},
        {"name": "resnet20", "width": 4},
        {"name": "resnet20", "width": 4, "norm": "group"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_weight_matching_recovers_a_planted_permutation(settings):
    model = built(**settings)
    model(IMAGES[0][0])
    state = snapshot(model)
    for seed in range(3):
        planted = shuffled(model, state, IMAGES[0][0], seed)
        assert distance(state, planted) > 0
        assert_same(align(model, state, planted, batches=IMAGES, seed=seed).state, state)


@given(st.integers(0, 1000))
def test_one_hidden_layer_gets_the_best_of_all_orders(seed):
    first, second = (snapshot(mlp(each, width=4, depth=1)) for each in (seed, seed + 1))

    def reordered(order):
        rows = {name: second[name][order] for name in ("0.weight", "0.bias")}
        return second | rows | {"2.weight": second["2.weight"][:, order]}

    best = min(map(list, itertools.permutations(range(4))), key=lambda order: distance(first, reordered(order)))
    result = align(mlp(width=4, depth=1), first, second, batches=TRAIN)
    assert result.permutations["0"].tolist() == best
    assert_same(result.state, reordered(best))


@given(st.integers(0, 1000), st.sampled_from([2, 3, 6]), st.booleans())
def test_blocks_get_the_best_allowed_order(seed, blocks, move):
    similarity, width = torch.randn(6, 6, generator=torch_rng(seed)).double(), 6 // blocks
    allowed = [
        list(order)
        for order in itertools.permutations(range(6))
        if all(unit // width == (order[at - at % width] if move else at) // width for at, unit in enumerate(order))
    ]
    best = allowed[int(similarity[torch.arange(6), torch.tensor(allowed)].sum(dim=1).argmax())]
    order = better_order(UnitGroup("g", 6, (), blocks=blocks, blocks_move=move), similarity)
    assert (list(range(6)) if order is None else order.tolist()) == best


def test_a_match_is_a_fixed_point_found_in_one_sweep():
    first = align(mlp(), trained(0), trained(1), batches=TRAIN)
    again = align(mlp(), trained(0), first.state, batches=TRAIN)
    assert first.sweeps > 1 and again.sweeps == 1
    assert_same(again.state, first.state)


def test_running_statistics_are_not_scored():
    reference, other = trained(0, norm=True), trained(1, norm=True)
    loud = [state | {"1.running_var": state["1.running_var"] * 1e6} for state in (reference, other)]
    found = [align(mlp(norm=True), *pair, batches=TRAIN).permutations for pair in ((reference, other), loud)]
    assert_same(*found)


def test_a_group_on_both_sides_of_a_tensor_never_gets_worse():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.enter, self.loop, self.head = nn.Linear(8, 6), nn.Linear(6, 6), nn.Linear(6, 4)
            nn.init.normal_(self.loop.weight)

        def forward(self, inputs):
            hidden = self.enter(inputs).relu()
            return self.head(hidden + self.loop(hidden))

    for seed in range(5):
        with seeded_globals(seed):
            model, other = Loop(), Loop().state_dict()
        result = align(model, model.state_dict(), other, batches=TRAIN)
        assert distance(model.state_dict(), result.state) <= distance(model.state_dict(), other)
        assert result.sweeps < 10


def test_activation_matching_maximises_correlation_across_batches():
    shape = {"width": 5, "depth": 1}
    inputs = torch.cat([inputs for inputs, _ in TRAIN])
    hidden = [loaded(trained(seed, **shape), **shape)[:2](inputs).detach() for seed in (0, 1)]
    correlation = torch.corrcoef(torch.cat(hidden, dim=1).T)[:5, 5:].nan_to_num()
    best = max(itertools.permutations(range(5)), key=lambda order: correlation[range(5), order].sum())
    result = align(mlp(**shape), trained(0, **shape), trained(1, **shape), method="activation", batches=iter(TRAIN))
    assert result.permutations["0"].tolist() == list(best)


def test_activation_matching_sees_channels_and_residual_streams():
    model = built(name="resnet20", width=4, depth=1, activation="tanh")
    state = snapshot(model)
    planted = shuffled(model, state, IMAGES[0][0])
    assert_same(align(model, state, planted, method="activation", batches=IMAGES).state, state)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("method", "steps"), [("weight", None), ("activation", None), ("ste", 12), ("anneal", 150)])
def test_every_method_lowers_the_barrier_and_changes_nothing_else(method, steps, norm):
    model, other = loaded(trained(0, norm=norm), norm=norm).train().requires_grad_(False), trained(1, norm=norm)
    generator = torch.get_rng_state()
    result, repeated = (
        align(model, model.state_dict(), other, method=method, batches=TRAIN[:2], steps=steps) for _ in range(2)
    )
    assert torch.equal(generator, torch.get_rng_state())
    assert_same(result.state, repeated.state)
    assert_same(model.state_dict(), trained(0, norm=norm))
    assert model.training and not model[0].weight.requires_grad
    torch.testing.assert_close(*(loaded(state, norm=norm)(TEST[0][0]) for state in (other, result.state)))
    before, after = (
        path_curve(model, model.state_dict(), state, TEST, points=3, calibration=TRAIN).loss_barrier
        for state in (other, result.state)
    )
    assert after < before / 2


def test_straight_through_improves_on_weight_matching():
    def midpoint_loss(method, seed):
        state = align(mlp(depth=4), trained(0, depth=4), trained(seed, depth=4), method=method, batches=TRAIN).state
        return path_curve(mlp(depth=4), trained(0, depth=4), state, TRAIN, points=3).loss[1]

    gains = [midpoint_loss("weight", seed) - midpoint_loss("ste", seed) for seed in (1, 2)]
    assert min(gains) >= 0 and max(gains) > 0


def test_many_models_keep_the_first_and_come_closer_to_their_mean():
    states = [trained(seed) for seed in range(5)]
    together = [each.state for each in align_many(mlp(), states, batches=TRAIN)]
    to_first = [align(mlp(), states[0], state, batches=TRAIN).state for state in states]
    assert_same(together[0], states[0])
    for state, original in zip(together, states, strict=True):
        torch.testing.assert_close(loaded(state)(TEST[0][0]), loaded(original)(TEST[0][0]))
    spreads = [sum(distance(state, average(group)) for state in group) for group in (together, to_first, states)]
    assert spreads[0] < spreads[1] < spreads[2]


def test_a_permutation_that_changes_the_function_is_refused():
    def spoil(state, *_):
        return state | {"0.weight": state["0.weight"].flip(0)}

    with mock.patch("fedalign.fusion.alignment.permute", spoil), pytest.raises(RunError, match="changed its outputs"):
        align(mlp(), trained(0), trained(1), batches=TRAIN)


def test_none_traces_nothing():
    model = Branching()
    with mock.patch("fedalign.fusion.alignment.trace", side_effect=AssertionError):
        result = align(model, model.state_dict(), model.state_dict(), method="none", batches=[])
    assert_same(result.state, model.state_dict())


@pytest.mark.parametrize("method", ["weight", "activation", "ste", "anneal"])
def test_a_model_without_hidden_units_says_so(method):
    model = nn.Linear(8, 4)
    results = align_many(model, [model.state_dict()] * 3, method=method, batches=TRAIN)
    assert "nothing was aligned" in results[2].notes[0]


def test_bad_arguments():
    with pytest.raises(InputError, match=r"'wieght'.*weight, activation"):
        align(mlp(), trained(0), trained(1), method="wieght", batches=TRAIN)
    with pytest.raises(InputError, match="batch"):
        align(mlp(), trained(0), trained(1), batches=[])
    with pytest.raises(InputError, match=r"'0.weight' has shape \(12, 8\).*\(5, 8\)"):
        align(mlp(), trained(0), mlp(width=5).state_dict(), batches=TRAIN)
