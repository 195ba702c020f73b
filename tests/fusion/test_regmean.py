import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedalign import fusion
from fedalign.errors import InputError
from fedalign.fusion.moments import pack_moments, permute_moments, unpack_moments
from fedalign.fusion.regmean import LeastSquares
from fedalign.neurons import permute, random_permutations, trace
from fedalign.runs.experiment import Experiment
from fedalign.seeding import derive_seed
from tests import tables, toys


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


class Transposed(nn.Module):
    """GPT-2's linear layer."""

    def __init__(self, size):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(size, size)), nn.Parameter(torch.randn(size))

    def forward(self, inputs):
        return torch.addmm(self.bias, inputs, self.weight)


def unlabelled(inputs):
    return [(some, torch.zeros(len(some))) for some in inputs.split(16)]


def least_squares(layer, inputs, targets):
    """The layer is linear in its parameters, so their Jacobian is the design matrix."""
    state = {name: torch.zeros_like(one) for name, one in layer.state_dict().items()}
    columns = torch.func.jacfwd(lambda state: torch.func.functional_call(layer, state, inputs).flatten())(state)
    design = torch.cat([column.flatten(1) for column in columns.values()], dim=1)
    fit = torch.linalg.lstsq(design, targets.flatten()[:, None], driver="gelsd").solution[:, 0]
    parts = fit.split([one.numel() for one in state.values()])
    return {name: part.view_as(one) for (name, one), part in zip(state.items(), parts, strict=True)}


def test_a_case_on_paper():
    # G₁ = 1, G₂ = 9, so W̄ = 3, ΣpG = 5 and Σp(W − W̄)G = (−1 + 9) / 2 = 4.
    model, states = nn.Linear(1, 1, bias=False), [{"weight": torch.tensor([[w]])} for w in (2.0, 4.0)]
    moments = [fusion.input_moments(model, unlabelled(torch.tensor([[x], [-x]]))) for x in (1.0, 3.0)]
    for ridge, expected in ((0, 3 + 4 / 5), (1, 3 + 4 / 10), (1e9, 3)):
        assert fusion.regmean(states, moments, ridge=ridge)["weight"].item() == pytest.approx(expected)
    assert fusion.regmean(states, moments, [9, 1], ridge=0)["weight"].item() == pytest.approx(3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Linear(5, 3, bias=False), (2, 5)),
        (lambda: Transposed(4), (4,)),
        (lambda: nn.Conv1d(2, 3, 2, padding="same"), (2, 5)),
        (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1), (2, 5, 4)),
        (lambda: nn.Conv2d(4, 6, 2, dilation=2, groups=2, padding=1, padding_mode="reflect"), (4, 4, 4)),
        (lambda: nn.Conv3d(2, 2, 2, groups=2, bias=False), (2, 3, 3, 3)),
    ],
)
def test_regmean_of_least_squares_fits_is_the_pooled_fit(make, shape):
    layer, sizes = make().double(), [20, 50, 30]
    inputs = [torch.randn(size, *shape).double() * torch.rand(shape).add(0.2) + torch.randn(shape) for size in sizes]
    targets = [torch.randn_like(layer(some)) for some in inputs]
    fits = [least_squares(layer, *pair) for pair in zip(inputs, targets, strict=True)]
    before = copy.deepcopy(fits)
    moments = (unpack_moments(pack_moments(fusion.input_moments(layer, unlabelled(some)))) for some in inputs)
    pooled = least_squares(layer, torch.cat(inputs), torch.cat(targets))
    torch.testing.assert_close(fusion.regmean(fits, moments, sizes, ridge=0), pooled)
    assert not torch.allclose(fusion.average(fits, sizes)["weight"], pooled["weight"], atol=0.01)
    torch.testing.assert_close(fits, before, rtol=0, atol=0)


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_an_input_that_no_model_saw_keeps_the_mean(ridge):
    states = [{"weight": torch.tensor([[1.0, w]])} for w in (2.0, 4.0)]
    for seen in ([1.0, 0.0], [0.0, 0.0]):
        moments = [{"weight": torch.diag(torch.tensor(seen))[None]}] * 2
        assert fusion.regmean(states, moments, ridge=ridge)["weight"].tolist() == [[1, 3]]


def test_under_a_mask_the_free_weights_minimise_the_objective():
    layer, start, problem = nn.Linear(6, 4, bias=False), torch.randn(4, 6), LeastSquares()
    frozen = torch.rand(4, 6) < 0.4
    frozen[0] = True
    weights, inputs = [start.where(frozen, torch.randn(4, 6)) for _ in "ab"], [torch.randn(30, 6) + 1 for _ in "ab"]
    for weight, some in zip(weights, inputs, strict=True):
        problem.add({"weight": weight}, fusion.input_moments(layer, unlabelled(some)), 0.5)
    mean = sum(weights) / 2
    solved = problem.solve({"weight": mean}, 0.1, {"weight": frozen})["weight"].requires_grad_()
    errors = [(some @ (solved - weight).T).square().sum(1).mean() for weight, some in zip(weights, inputs, strict=True)]
    (sum(errors) / 2 + 0.1 * torch.cat(inputs).square().mean() * (solved - mean).square().sum()).backward()
    assert torch.equal(solved[frozen], start[frozen])
    assert solved.grad[~frozen].abs().max() < 1e-5 < solved.grad[1:][frozen[1:]].abs().min()


def test_permuted_moments_are_those_of_the_permuted_model():
    convolutions = [nn.Conv2d(1, 4, 2), nn.ReLU(), nn.Conv2d(4, 4, 2, groups=4), nn.ReLU(), nn.Conv2d(4, 3, 2)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(12, 5), nn.Tanh(), Transposed(5))
    inputs, state = torch.randn(20, 1, 5, 5), copy.deepcopy(model.state_dict())
    neurons, moments = trace(model, inputs), fusion.input_moments(model, unlabelled(inputs))
    orders = random_permutations(neurons, torch.Generator().manual_seed(1))
    model.load_state_dict(permute(state, neurons, orders))
    measured = fusion.input_moments(model, unlabelled(inputs))
    assert [key for key in moments if torch.allclose(moments[key], measured[key])] == ["0.weight"]
    torch.testing.assert_close(permute_moments(moments, state, neurons, orders), measured)


def test_pytorchs_attention_is_seen_and_an_embedding_is_left_to_the_mean():
    model = nn.Sequential(nn.Embedding(7, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Linear(4, 7))
    model[2].weight, tokens, block = model[0].weight, torch.randint(7, (6, 5)), model[1]
    moments = fusion.input_moments(model, unlabelled(tokens))
    layers = ["self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight"]
    assert list(moments) == [f"1.{name}" for name in layers]
    embedded, out = model.eval()[0](tokens), block.self_attn.out_proj
    attended = block.self_attn(embedded, embedded, embedded)[0]
    mixed = torch.linalg.solve(out.weight, (attended - out.bias).flatten(0, 1).T).T
    for name, rows in zip(layers, (embedded, mixed, block.norm1(embedded + attended)), strict=False):
        rows = functional.pad(rows.reshape(30, 4), (0, 1), value=1)
        torch.testing.assert_close(moments[f"1.{name}"][0], rows.T @ rows / 30, rtol=1e-4, atol=1e-4)


def test_a_tied_weight_is_solved_once_for_all_of_its_inputs():
    models, inputs = [toys.Awkward(3) for _ in range(2)], torch.randn(2, 100, 1, 6, 6)
    states = [model.state_dict() for model in models]
    moments = [fusion.input_moments(model, unlabelled(own)) for model, own in zip(models, inputs, strict=True)]
    merged = fusion.regmean(states, moments, ridge=0)
    assert merged["first.weight"].equal(merged["second.weight"])
    seen, wanted = [], []
    for model, own in zip(models, inputs, strict=True):
        features = model.conv(own).flatten(1)
        seen.append(torch.cat([features, model.first(features).relu()]))
        wanted.append(seen[-1] @ model.first.weight.T)
    fit = torch.linalg.lstsq(torch.cat(seen), torch.cat(wanted)).solution.T
    torch.testing.assert_close(merged["first.weight"], fit, rtol=0, atol=1e-3)


def test_bad_input_is_refused():
    model = nn.Linear(2, 2)
    states, moments = [model.state_dict()] * 2, fusion.input_moments(model, unlabelled(torch.ones(1, 2)))
    for others, problem in [
        ([moments], "2 models need 2 sets of moments"),
        ([moments, {"weight": moments["weight"] * torch.nan}], "not finite"),
        ([moments, {"weight": torch.eye(5)[None]}], "does not fit"),
        ([moments, {"other": torch.eye(2)[None]}], "does not fit"),
    ]:
        with pytest.raises(InputError, match=problem):
            fusion.regmean(states, others)
    with pytest.raises(InputError, match="ridge"):
        fusion.regmean(states, [moments] * 2, ridge=-1)
    with pytest.raises(InputError, match="no examples"):
        fusion.input_moments(model, [])


ONE_ROUND = {"rounds": 1, "partition.name": "dirichlet", "partition.alpha": 0.5, "output.keep_clients": True}


def clients_of(result, settings):
    """Each client's model, and its moments on all of its examples, from the run's files."""
    experiment = Experiment(toys.config(ONE_ROUND, settings))
    federation, model = experiment.federation, experiment.seeded_model()
    sizes, states = federation.client_sizes(0).tolist(), toys.client_weights(result)

    def moments(client, state):
        model.load_state_dict(state)
        options = {"batch_size": sizes[client], "steps": 1, "rng": np.random.default_rng(0)}
        return fusion.input_moments(model, federation.client_batches(client, 0, **options))

    return experiment, [states[client] for client in range(len(sizes))], moments, sizes


def test_the_aggregator_is_regmean_of_the_clients_and_counts_their_moments(tmp_path):
    settings = {"strategy.aggregator": "regmean", "strategy.aggregator_args": {"ridge": 0.03}}
    result, plain = toys.run(tmp_path / "a", ONE_ROUND, settings), toys.run(tmp_path / "b", ONE_ROUND)
    _, states, moments, sizes = clients_of(result, settings)
    expected = fusion.regmean(states, map(moments, range(4), states), sizes, ridge=0.03)
    torch.testing.assert_close(toys.weights(result), expected, rtol=0, atol=1e-5)
    assert not torch.allclose(expected["head.weight"], toys.weights(plain)["head.weight"], atol=1e-3)
    # A triangle of float32 values for each layer, with NumPy's 128-byte header.
    triangles = sum(4 * size * (size + 1) // 2 + 128 for size in (37, 17, 17))
    assert result.metrics[0]["bytes_up"] - plain.metrics[0]["bytes_up"] == 4 * triangles


def test_a_shared_weight_is_solved_without_its_kept_local_bias(tmp_path):
    settings = {"strategy.aggregator": "regmean", "strategy.aggregator_args": {"ridge": 0}}
    result = toys.run(tmp_path, ONE_ROUND, settings, {"strategy.keep_local": "fc1.bias"})
    _, states, moments, sizes = clients_of(result, settings)
    unbiased = [
        {"fc1.weight": moments(client, state)["fc1.weight"][:, :-1, :-1]} for client, state in enumerate(states)
    ]
    expected = fusion.regmean(states, unbiased, sizes, ridge=0)["fc1.weight"]
    torch.testing.assert_close(toys.weights(result)["fc1.weight"], expected, rtol=0, atol=1e-5)


def test_after_matching_it_is_regmean_of_the_matched_clients(tmp_path):
    settings = {"strategy.aggregator": "matched-regmean", "client.independent_init": True}
    result = toys.run(tmp_path, ONE_ROUND, settings)
    experiment, states, moments, sizes = clients_of(result, settings)
    model, inputs = experiment.seeded_model(), experiment.example_inputs()
    options = {"batches": unlabelled(inputs), "seed": derive_seed(0, "matched", 1)}
    order = sorted(range(4), key=lambda client: (-sizes[client], client))
    matched = [one.state for one in fusion.align_many(model, [states[client] for client in order], **options)]
    expected = fusion.regmean(matched, map(moments, order, matched), [sizes[client] for client in order])
    outputs = [torch.func.functional_call(model, state, inputs) for state in (toys.weights(result), expected)]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)


def test_a_client_measures_no_more_examples_than_it_is_asked_to(tmp_path):
    def model(examples):
        settings = {"strategy.aggregator": "regmean", "strategy.aggregator_args": {"examples": examples}}
        return toys.run(tmp_path / str(examples), ONE_ROUND, settings).model_path.read_bytes()

    assert model(120) == model(500) != model(3) != model(4)
    with pytest.raises(InputError, match="examples must be a whole number"):
        model(0)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.name": "tests.toys:Awkward"},
        {"strategy.name": "fedper"},
        {"strategy.name": "fedpnu"},
        {"model.lora_rank": 2, "local.name": "rolora"},
    ],
    ids=str,
)
def test_it_combines_with_tied_frozen_and_kept_local_weights(tmp_path, settings):
    result = toys.run(tmp_path / "a", settings, {"strategy.aggregator": "regmean"})
    stiff = {"strategy.aggregator": "regmean", "strategy.aggregator_args": {"ridge": 1e9}}
    plain = toys.weights(toys.run(tmp_path / "b", settings))
    torch.testing.assert_close(toys.weights(toys.run(tmp_path / "c", settings, stiff)), plain)
    assert not torch.allclose(toys.weights(result)["head.weight"], plain["head.weight"], atol=1e-5)


def test_moments_that_cannot_fit_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("fedalign.simulation.checks.memory_bytes", lambda: 10**9)
    with pytest.raises(InputError, match="RegMean's moments need about"):
        toys.run(tmp_path, {"strategy.aggregator": "regmean", "model.width": 10_000, "model.depth": 1})


def test_a_gpu_gives_the_cpus_model(tmp_path, card):
    settings = {"strategy.aggregator": "regmean", "strategy.name": "fedpfn", "rounds": 1}
    settings |= {"model.name": "tests.toys:normalised_convnet"}
    on_gpu = toys.run(tmp_path / "gpu", settings, {"engine.device": "cuda", "engine.workers": "auto"})
    assert on_gpu.summary["hardware"]["captured"]
    if card:
        torch.testing.assert_close(toys.weights(on_gpu), toys.weights(toys.run(tmp_path / "cpu", settings)))


@pytest.mark.parametrize("aggregator", ["regmean", "matched-regmean"])
def test_a_regression_with_one_client_keeps_that_clients_model(tmp_path, aggregator):
    settings = tables.regression(tmp_path) | {"rounds": 1, "output.keep_clients": True}
    settings |= {"partition.name": "iid", "partition.clients": 1}
    run = toys.run(tmp_path / "run", settings, {"strategy.aggregator": aggregator})
    torch.testing.assert_close(toys.weights(run), toys.client_weights(run)[0])


@pytest.mark.parametrize("aggregator", ["matched", "matched-regmean"])
def test_matching_is_refused_where_no_unit_can_move(tmp_path, aggregator):
    with pytest.raises(InputError, match="need hidden units that can move"):
        toys.run(tmp_path, {"model.name": "tests.toys:Faulty", "model.width": None, "strategy.aggregator": aggregator})
