"""Each method against its definition, written out plainly."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy

from fedalign.errors import InputError
from fedalign.methods.assembly import configured_methods
from fedalign.neurons import permute, random_permutations, trace
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.strategies import FedPFN, Matched, Round, Update
from tests import toys
from tests.strategies.plain_loop import plain_federation

SKEWED = {"partition.name": "dirichlet", "partition.alpha": 0.3}
NORMED = {"model.norm": "batch", "client.batch_size": 64, "client.epochs": 3}
HIDDEN = ("fc1.weight", "fc2.weight")


def adjusted(model, server, inputs, labels, counts, free):
    shares = (counts + 0.01) / (counts + 0.01).sum()
    cross_entropy(model(inputs) + 0.7 * shares.log(), labels).backward()


def not_true(model, server, inputs, labels, counts, free):
    logits, teacher, total = model(inputs), copy.deepcopy(server).eval()(inputs).detach(), 0
    for own, theirs, label in zip(logits, teacher, labels, strict=True):
        others = [index for index in range(len(own)) if index != label]
        p, q = (own[others] / 2).softmax(0), (theirs[others] / 2).softmax(0)
        total += (q * (q / p).log()).sum()
    (cross_entropy(logits, labels) + 3 * 2**2 * total / len(labels)).backward()


def centred(model, server, inputs, labels, counts, free):
    cross_entropy(model(inputs), labels).backward()
    for name in HIDDEN:
        for row, chosen in zip(model.get_parameter(name).grad, free[name], strict=True):
            row[chosen] -= row[chosen].mean()


def sharpness_aware(backward):
    def twice(model, server, inputs, labels, counts, free):
        backward(model, server, inputs, labels, counts, free)
        ascent, moved = {name: one.grad * free[name] for name, one in model.named_parameters()}, copy.deepcopy(model)
        norm = torch.cat([one.flatten() for one in ascent.values()]).norm()
        for name, weight in moved.named_parameters():
            weight.data += 0.1 * ascent[name] / norm
        moved.zero_grad()
        backward(moved, server, inputs, labels, counts, free)
        for weight, theirs in zip(model.parameters(), moved.parameters(), strict=True):
            weight.grad = theirs.grad

    return twice


def plain(model, server, inputs, labels, counts, free):
    cross_entropy(model(inputs), labels).backward()


GRADIENTS_ONLY = {"local.centre.weights": False}


@pytest.mark.parametrize(
    ("settings", "backward"),
    [
        ({"local.name": "logit-adjust", "local.logit_adjust.tau": 0.7} | SKEWED, adjusted),
        ({"local.name": "ntd", "local.ntd.beta": 3, "local.ntd.temperature": 2} | NORMED, not_true),
        ({"local.name": "centre"} | GRADIENTS_ONLY, centred),
        ({"local.name": "centre", "strategy.name": "fedpnu"} | GRADIENTS_ONLY, centred),
        ({"local.name": "sam", "local.sam.rho": 0.1} | NORMED, sharpness_aware(plain)),
        ({"local.name": "sam", "local.sam.rho": 0.1, "strategy.name": "fedpfn"}, sharpness_aware(plain)),
        ({"local.name": ["centre", "sam"], "local.sam.rho": 0.1} | GRADIENTS_ONLY, sharpness_aware(centred)),
    ],
)
def test_a_method_equals_a_plain_loop(tmp_path, settings, backward):
    result = toys.run(tmp_path, settings)
    close = {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config, backward)), **close)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config)), **close)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy.name": "fedpfn", "client.weight_decay": 0},
        {"strategy.name": "fedpfn", "strategy.mask_every": 0, "strategy.prune": True},
        {"client.independent_init": True, "strategy.aggregator": "fedavgm", "strategy.server_momentum": 0},
        {"model.name": "resnet20", "model.width": 4, "model.depth": 1, "rounds": 1},
    ],
    ids=str,
)
def test_centred_units_sum_to_zero_and_the_classifier_does_not(tmp_path, settings):
    weights = toys.weights(toys.run(tmp_path, {"local.name": "centre"}, settings))
    sums = {name: one.flatten(1).sum(1).abs().max() for name, one in weights.items() if one.dim() > 1}
    assert sums.pop("head.weight") > 0.01
    assert max(sums.values()) < 1e-5
    if settings.get("strategy.prune"):
        assert (weights["fc1.weight"] == 0).float().mean() > 0.3


def test_centring_leaves_a_pretrained_models_sums_as_they_are(tmp_path):
    start = Experiment(toys.config()).seeded_model().state_dict()
    save_file(start, tmp_path / "start.safetensors")
    settings = {"local.name": "centre", "model.init": str(tmp_path / "start.safetensors"), "client.weight_decay": 0}
    weights = toys.weights(toys.run(tmp_path / "run", settings))
    for name in HIDDEN:
        assert not torch.allclose(weights[name], start[name], atol=1e-3)
        torch.testing.assert_close(weights[name].sum(1), start[name].sum(1))


def partly_loaded(num_classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, num_classes))
    model[1].weight.data = torch.linspace(-0.1, 0.2, 8 * 36).view(8, 36)
    return model


def test_centring_rewrites_the_weights_that_a_factory_draws_and_not_those_that_it_loads(tmp_path):
    settings = {"local.name": "centre", "model.name": f"{__name__}:partly_loaded", "client.weight_decay": 0}
    weights = toys.weights(toys.run(tmp_path, settings, {"rounds": 1}))
    torch.testing.assert_close(weights["1.weight"].sum(1), partly_loaded(3)[1].weight.sum(1))
    assert weights["3.weight"].sum(1).abs().max() < 1e-5


@pytest.mark.parametrize("nesterov", [False, True])
def test_fednovas_effective_steps_are_how_far_pytorchs_sgd_moves(nesterov):
    settings = {"local.name": ["fednova", "fedprox"], "local.fedprox.mu": 0.5, "client.optimizer": "torch.optim:SGD"}
    config = toys.config(settings, {"client.optimizer_args.nesterov": nesterov})
    fednova = configured_methods(config, (nn.Linear(1, 1), torch.ones(1, 1)))["fednova"]
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.03, momentum=0.9, nesterov=nesterov)
    for _ in range(9):
        optimizer.zero_grad()
        (0.5 / 2 * weight**2 - weight).backward()
        optimizer.step()
    assert fednova.effective_steps(9, 0.03) == pytest.approx(weight.item() / 0.03, rel=1e-5)


def test_a_layer_to_exclude_must_exist(tmp_path):
    with pytest.raises(InputError, match=r"local.centre.exclude: 'conv1' matches no"):
        toys.run(tmp_path, {"local.name": "centre", "local.centre.exclude": "conv1"})


@pytest.mark.parametrize("strategy", ["fedavg", "fedpfn"])
def test_fedacg_equals_its_papers_recursion(tmp_path, strategy):
    common = {"strategy.name": strategy, "strategy.fraction": 0.5, "rounds": 4}
    result = toys.run(tmp_path, common, {"local.name": "fedacg", "local.fedacg.momentum": 0.6, "local.fedacg.mu": 0.5})
    proximal = toys.config(common, {"local.name": "fedprox", "local.fedprox.mu": 0.5})
    model = Experiment(proximal).seeded_model().state_dict()
    momentum = {name: torch.zeros_like(weight) for name, weight in model.items()}
    for number in range(1, 5):
        free = {name: ~held | (strategy == "fedavg") for name, held in FedPFN().mask(number).frozen(model).items()}
        sent = {name: model[name] + 0.6 * momentum[name] * free[name] for name in model}
        mean, before = plain_federation(proximal, start=sent, rounds=[number]), dict(model)
        for name in model:
            momentum[name] = torch.where(free[name], 0.6 * momentum[name] + mean[name] - sent[name], momentum[name])
            model[name] = model[name] + momentum[name] * free[name]
    torch.testing.assert_close(toys.weights(result), dict(model), rtol=1e-4, atol=2e-5)
    moved = torch.cat([(model[name] - before[name]).flatten() for name in model]).norm()
    assert result.metrics[-1]["update_norm"] == pytest.approx(float(moved), rel=1e-3)


def test_fedacg_as_a_strategy_is_fedavg_with_the_method(tmp_path):
    toys.run(tmp_path / "a", {"strategy.name": "fedacg", "rounds": 2})
    resumed = toys.run(tmp_path / "a", {"local.name": "fedacg"}, resume=True)
    toys.assert_same(resumed, toys.run(tmp_path / "b", {"strategy.name": "fedacg"}))


def test_the_moving_average_is_the_weighted_mean_of_the_rounds_models(tmp_path):
    settings = {"eval.ema": 0.5, "model.norm": "batch", "data.validation": 0.2}
    results = [toys.run(tmp_path / str(rounds), settings, {"rounds": rounds}) for rounds in (1, 2, 3)]
    first, second, third = map(toys.weights, results)
    average = load_file(results[-1].path / "ema.safetensors")
    expected = {name: (first[name] + 2 * second[name] + 4 * third[name]) / 7 for name in third}
    expected |= {name: count for name, count in third.items() if not count.is_floating_point()}
    torch.testing.assert_close(average, expected)

    experiment, line = Experiment(results[-1].config), results[-1].metrics[-1]
    model = experiment.make_model().eval()
    model.load_state_dict(expected)
    for split, prefix in (("test", "ema_"), ("validation", "ema_validation_")):
        [(inputs, labels)] = experiment.federation.batches(split, 0, 1_000)
        assert line[f"{prefix}loss"] == pytest.approx(cross_entropy(model(inputs), labels).item(), rel=1e-4)
        assert line[f"{prefix}accuracy"] == pytest.approx((model(inputs).argmax(1) == labels).float().mean().item())
    assert results[-1].summary["ema_accuracy"] == line["ema_accuracy"]


def test_the_moving_average_keeps_an_infinite_buffer(tmp_path):
    result = toys.run(tmp_path, {"eval.ema": 0.9, "model.name": "tests.toys:Awkward"})
    assert read_checkpoint(result.path / "checkpoint.safetensors").parts["ema"]["floor"] == -torch.inf


def test_matching_undoes_planted_permutations_before_the_mean():
    torch.manual_seed(0)
    model, inputs = (
        nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 8), nn.ReLU(), nn.Linear(8, 3)),
        torch.randn(4, 6),
    )
    start, neurons, sizes = copy.deepcopy(model.state_dict()), trace(model, inputs), [1, 2, 5]
    clients = [{name: one + 0.02 * torch.randn_like(one) for name, one in start.items()} for _ in sizes]
    current, aggregator = Round(1, start, list(start), [0, 1, 2], []), Matched(model, inputs)
    aggregator.begin(current)
    for client, (state, size) in enumerate(zip(clients, sizes, strict=True)):
        shuffled = permute(state, neurons, random_permutations(neurons, torch.Generator().manual_seed(client)))
        aggregator.add(Update(client, size, shuffled, {}, 0.0, {}, {}))
    expected = {name: sum(size * one[name] for size, one in zip(sizes, clients, strict=True)) / 8 for name in start}
    torch.testing.assert_close(aggregator.finish(current), expected)


def test_matching_rescues_clients_that_start_apart(tmp_path):
    apart = {"client.independent_init": True, "rounds": 1, "client.epochs": 10, "partition.name": "iid"}
    matched = toys.run(tmp_path / "matched", apart, {"strategy.aggregator": "matched"})
    assert matched.metrics[0]["loss"] < toys.run(tmp_path / "mean", apart).metrics[0]["loss"] / 2


@pytest.mark.parametrize("regularizer", ["l2", "l2-init", "wasserstein"])
def test_a_penalty_can_leave_out_the_normalisation_gains(tmp_path, regularizer):
    common = {"model.norm": "layer", "local.name": regularizer, f"local.{regularizer}.strength": 0.1}
    result = toys.run(tmp_path / "a", common, {f"local.{regularizer}.gains": False})
    others = [name for name, one in toys.weights(result).items() if one.dim() == 2 or name.endswith("bias")]
    assert len(others) == len(toys.weights(result)) - 2
    toys.assert_same(result, toys.run(tmp_path / "b", common, {f"local.{regularizer}.layers": others}))
