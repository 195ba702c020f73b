"""The federated LoRA methods and the averaging error, against cases worked out on paper and against whole matrices."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fedalign.errors import InputError
from fedalign.methods import FedRot, FlexLora, Reply, ServerContext
from fedalign.methods.lora.factors import MeanProduct, find_adapters
from fedalign.runs.experiment import Experiment
from fedalign.strategies.lora import AveragingError
from fedalign.strategies.updates import Round
from tests import toys

peft = pytest.importorskip("peft")

A, B = "fc.lora_A.default.weight", "fc.lora_B.default.weight"
LORA = {"model.lora_rank": 2, "client.lr": 0.1, "output.keep_clients": True}


def pair(b, a):
    return {B: torch.tensor(b, dtype=torch.float32), A: torch.tensor(a, dtype=torch.float32)}


def product(state, layer="fc"):
    return state[f"{layer}.lora_B.default.weight"].double() @ state[f"{layer}.lora_A.default.weight"].double()


def client_sizes():
    return Experiment(toys.config()).federation.client_sizes(0).tolist()


def error_of(start, clients, result):
    current = Round(1, start, list(start), [], [], accepted=len(clients))
    error = AveragingError()
    list(error.process(current, (SimpleNamespace(state=state, examples=examples) for examples, state in clients)))
    return error.round_metrics(current, result).get("lora_error")


def flexlora(start, clients):
    method, server = FlexLora(), ServerContext(1, start, {}, {})
    method.adapters = find_adapters(start)
    for examples, state in clients:
        method.collect(server, Reply(0, examples, 0, {name: state[name] - start[name] for name in start}, {}, {}))
    return method.finish(server, {name: torch.zeros_like(one) for name, one in start.items()})


def fedrot(received, trained, number, strength=1.0):
    method, weights = FedRot(strength), {name: one.clone() for name, one in trained.items()}
    method.adapters = find_adapters(received)
    method.end(SimpleNamespace(round=number, weights=weights, global_weights=received))
    return weights


# The products are diag(4, 0) and diag(0, 4). At weights of 3 and 1, their mean is diag(3, 1).
START, CLIENTS = pair([[0], [0]], [[-1, 1]]), [(3, pair([[4], [0]], [[1, 0]])), (1, pair([[0], [4]], [[0, 1]]))]


def test_the_error_of_averaging_factors_on_paper():
    # The means' product is [[2.25, 0.75], [0.75, 0.25]], so each entry is off by 0.75.
    assert error_of(START, CLIENTS, pair([[3], [1]], [[0.75, 0.25]])) == pytest.approx(1.5 / math.sqrt(10))
    assert error_of(CLIENTS[0][1], CLIENTS[:1], CLIENTS[0][1]) is None


def test_flexlora_on_paper():
    result = flexlora(START, CLIENTS)
    # diag(3, 0), with the sign that keeps A on the side where it started.
    torch.testing.assert_close(result, pair([[-3], [0]], [[-1, 0]]))
    assert error_of(START, CLIENTS, result) == pytest.approx(1 / math.sqrt(10))


@pytest.mark.parametrize(("number", "angle", "strength"), [(1, 0, 1), (2, 90, 1), (3, 180, 1), (2, 45, 0.5)])
def test_fedrot_on_paper(number, angle, strength):
    # The client's A is the global one after a quarter turn, and its B after a half turn.
    received = pair([[1, 0], [0, 2]], [[1, 0], [0, 1]])
    trained = pair([[-1, 0], [0, -2]], [[0, -1], [1, 0]])
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    turn = torch.tensor([[cos, -sin], [sin, cos]])
    expected = {B: trained[B] @ turn, A: turn.T @ trained[A]}
    torch.testing.assert_close(fedrot(received, trained, number, strength), expected)


def test_fedrot_neither_reflects_nor_follows_a_zero_and_passes_on_a_diverged_client():
    received, mirrored = pair([[0, 0]], [[2, 0], [0, 1]]), pair([[1, 2]], [[2, 0], [0, -1]])
    for number in (2, 3):
        torch.testing.assert_close(fedrot(received, mirrored, number), mirrored)
    assert fedrot(received, pair([[1, 2]], [[math.nan, 0], [0, 1]]), 2)[A].isnan().any()


LAYERS = {
    "linear": (lambda: nn.Linear(7, 9), lambda: torch.eye(7)),
    "narrower than the rank": (lambda: nn.Linear(7, 3), lambda: torch.eye(7)),
    "convolution": (lambda: nn.Conv2d(2, 6, 2), lambda: torch.eye(8).view(8, 2, 2, 2)),
    "embedding": (lambda: nn.Embedding(7, 9), lambda: torch.arange(7)),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), lambda: torch.eye(16).view(16, 4, 2, 2)),
}


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize("clients", [1, 2, 7])
@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer_against_what_peft_computes(kind, clients):
    torch.manual_seed(clients)
    model, inputs = nn.ModuleDict({"fc": LAYERS[kind][0]()}), LAYERS[kind][1]()
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["fc"]), model)

    def drawn():
        return {name: torch.randn_like(one) for name, one in model.named_parameters() if one.requires_grad}

    @torch.no_grad()
    def matrix(state):
        model.load_state_dict(state, strict=False)
        added = (model.fc(inputs) - model.fc.base_layer(inputs)).flatten(1).T
        return added.unflatten(0, (2 if kind == "grouped" else 1, -1))

    start, trained = drawn(), [(1 + client, drawn()) for client in range(clients)]
    mean = sum(examples * matrix(state) for examples, state in trained) / sum(examples for examples, _ in trained)
    (u, values, vt), rank = torch.linalg.svd(mean, full_matrices=False), 4 // len(mean)
    best, result = (u * values[:, None])[..., :rank] @ vt[:, :rank], flexlora(start, trained)
    torch.testing.assert_close(matrix(result), best, rtol=0, atol=1e-4)
    expected = (best - mean).norm() / (mean - matrix(start)).norm()
    assert error_of(start, trained, result) == pytest.approx(float(expected), abs=1e-5)
    for number in (2, 3):
        turned = fedrot(start, trained[0][1], number)
        torch.testing.assert_close(matrix(turned), matrix(trained[0][1]), rtol=0, atol=1e-4)
    [adapter] = find_adapters(start)
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, target_modules=["fc"]), new := nn.ModuleDict({"fc": LAYERS[kind][0]()})
    )
    assert (new.get_parameter(adapter.a).any(), new.get_parameter(adapter.b).any()) == (True, False)


def test_a_mean_of_many_products_holds_no_more_than_a_few():
    mean = MeanProduct()
    for _ in range(100):
        mean.add((torch.ones(1, 6, 2), torch.ones(1, 2, 9)), 1)
    b, a = mean.factors()
    assert a.shape[1] <= 12
    torch.testing.assert_close(b @ a, torch.full((1, 6, 9), 2.0, dtype=torch.float64))


@pytest.mark.parametrize("name", ["none", "ffa-lora", "rolora", "flexlora", "fedrot"])
def test_a_run_logs_the_error_of_its_clients_whole_matrices(tmp_path, name):
    before = toys.weights(toys.run(tmp_path, LORA, {"local.name": name, "rounds": 1}))
    run = toys.run(tmp_path, LORA, {"local.name": name, "rounds": 2}, resume=True)
    after, clients, sizes = toys.weights(run), toys.client_weights(run), client_sizes()
    error = change = 0
    for layer in ("fc1", "fc2"):
        mean = sum(sizes[client] * product(state, layer) for client, state in clients.items()) / sum(sizes)
        error += (product(after, layer) - mean).square().sum()
        change += (product(before, layer) - mean).square().sum()
        if name == "flexlora":
            distance = torch.linalg.svdvals(mean)[2:].norm().item()
            assert (product(after, layer) - mean).norm().item() == pytest.approx(distance, rel=1e-3)
    assert run.metrics[1]["lora_error"] == pytest.approx(math.sqrt(error / change), abs=1e-6)
    assert (max(line["lora_error"] for line in run.metrics) < 1e-4) == (name in ("ffa-lora", "rolora"))

    still = {key for key in before if "lora_" in key and before[key].equal(after[key])}
    frozen = {"ffa-lora": "lora_A", "rolora": "lora_B"}.get(name, "nothing")
    assert still == {key for key in before if frozen in key}
    assert all(state[key].equal(before[key]) for state in clients.values() for key in still)


def test_a_run_without_shared_adapters_logs_no_error(tmp_path):
    assert "lora_error" not in toys.run(tmp_path / "a", {"rounds": 1}).metrics[0]
    assert "lora_error" not in toys.run(tmp_path / "b", LORA, {"rounds": 1, "strategy.keep_local": "*_B"}).metrics[0]


def test_nothing_moves_the_factor_that_ffa_lora_freezes(tmp_path):
    first = toys.weights(toys.run(tmp_path / "first", LORA, {"local.name": "ffa-lora", "rounds": 1}))
    pushes = {"local.name": ["fedacg", "ffa-lora", "feddyn"], "strategy.aggregator": "fedadam"}
    last = toys.weights(toys.run(tmp_path / "last", LORA, pushes, {"reset.name": "shrink-perturb"}))
    assert all(first[key].equal(last[key]) == ("lora_A" in key) for key in first if "lora_" in key)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"local.name": "rolora"}, "set model.lora_rank"),
        (LORA | {"local.name": ["rolora", "fedrot"]}, "choose one"),
        (LORA | {"local.name": "rolora", "strategy.name": "fedpnu"}, "mask reverses"),
        (LORA | {"local.name": "fedrot", "strategy.name": "fedpfn"}, "mask holds some"),
        (LORA | {"local.name": "flexlora", "strategy.name": "fedpfn"}, "mask holds some"),
        (LORA | {"local.name": "flexlora", "strategy.aggregator": "median"}, "any aggregator but the mean"),
        (LORA | {"local.name": ["fedacg", "flexlora"]}, "conflicts with FedACG"),
        (LORA | {"local.name": "fedrot", "strategy.keep_local": "*_B"}, "is kept local"),
    ],
)
def test_what_would_undo_a_method_is_refused_before_any_training(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        toys.run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()
