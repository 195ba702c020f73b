"""`client.keep_optimizer`, against loops in which each client owns a PyTorch optimiser."""

import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.errors import InputError, RunError
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import FedPFN
from tests import toys
from tests.strategies.plain_loop import fresh_optimizer, weighted_mean

KEEP = {"client.keep_optimizer": True}
ADAMW = {"client.optimizer": "adamw", "client.lr": 0.01, "client.weight_decay": 0.1}


def client_batches(experiment, number, client):
    size, federation = experiment.config.client.batch_size, experiment.federation
    steps, rng = math.ceil(federation.client_size(client, 0) / size), numpy_rng(0, "batches", number, client)
    return list(federation.client_batches(client, 0, batch_size=size, steps=steps, rng=rng))


class Scalars(torch.nn.Module):
    """The model with a parameter for each entry. A frozen entry then has no gradient, so PyTorch leaves it alone."""

    def __init__(self, model):
        super().__init__()
        self.count = sum(weight.numel() for weight in model.parameters())
        self.entries = torch.nn.ParameterList(torch.zeros(()) for _ in range(self.count))

    def step(self, model, optimizer, frozen):
        weights, gradients = (torch.cat([get(one).flatten() for one in model.parameters()]) for get in GETTERS)
        for entry, weight, gradient, is_frozen in zip(self.entries, weights, gradients, frozen, strict=True):
            entry.data, entry.grad = weight.clone(), None if is_frozen else gradient
        optimizer.step()
        torch.nn.utils.vector_to_parameters(torch.stack(list(self.entries)).detach(), model.parameters())


GETTERS = (lambda weight: weight.detach(), lambda weight: weight.grad)


def tiny(num_classes):
    return torch.nn.Sequential(torch.nn.AvgPool2d(3), torch.nn.Flatten(), torch.nn.Linear(4, num_classes))


def plain_loop(config):
    experiment = Experiment(config)
    server, sizes = experiment.seeded_model(), experiment.federation.client_sizes(0).tolist()
    scalars = [Scalars(server) for _ in sizes]
    optimizers = [fresh_optimizer(one, config.client, config.client.lr) for one in scalars]
    for number in range(1, config.rounds + 1):
        cohort = numpy_rng(0, "cohort", number).choice(4, 3, replace=False).tolist()
        masks = FedPFN().mask(number).frozen(dict(server.named_parameters())).values()
        frozen = torch.cat([mask.flatten() for mask in masks]) & (config.strategy.name != "fedavg")
        models = [copy.deepcopy(server) for _ in cohort]
        for client, model in zip(cohort, models, strict=True):
            batches = client_batches(experiment, number, client)
            for step, (inputs, labels) in enumerate(batches):
                model.zero_grad()
                cross_entropy(model(inputs), labels).backward()
                is_reversed = config.strategy.name == "fedpnu" and step >= len(batches) / 2
                scalars[client].step(model, optimizers[client], frozen ^ is_reversed)
        server.load_state_dict(weighted_mean([one.state_dict() for one in models], [sizes[one] for one in cohort]))
    return dict(server.state_dict())


class Counting(torch.optim.SGD):
    """Keeps a Python number for each weight, or with `shared` for each group."""

    def __init__(self, params, lr, shared=False):
        super().__init__(params, lr)
        self.shared = shared

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.param_groups[0] if self.shared else self.state[weight]
            state["steps"] = state.get("steps", 0) + 1
            weight.data -= weight.grad / (10 + state["steps"])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy.name": "fedavg"},
        {"strategy.name": "fedpfn"},
        {"strategy.name": "fedpnu"},
        {"strategy.name": "fedpfn"} | ADAMW,
        {"strategy.name": "fedpnu"} | ADAMW | {"client.optimizer": "adam"},
        {"client.optimizer": "torch.optim:RMSprop", "client.momentum": 0.5},
    ],
    ids=str,
)
def test_each_weight_has_the_optimiser_that_it_would_have_alone(tmp_path, settings):
    result = toys.run(tmp_path, KEEP, {"model.name": f"{__name__}:tiny", "strategy.fraction": 0.75}, settings)
    torch.testing.assert_close(toys.weights(result), plain_loop(result.config), rtol=1e-4, atol=2e-6)


def test_a_reset_clears_the_state_and_none_of_it_travels(tmp_path):
    kept, fresh = (toys.run(tmp_path / str(len(one)), ADAMW, {"reset.name": "head"}, one) for one in (KEEP, {}))
    assert [(line["bytes_up"], line["bytes_down"]) for line in kept.metrics] == [
        (line["bytes_up"], line["bytes_down"]) for line in fresh.metrics
    ]
    state = read_checkpoint(kept.path / "checkpoint.safetensors").parts["optimizer/0"]
    for kind in ("momentum", "squares", "steps"):
        assert state[f"{kind}/fc1.weight"].any()
        assert not state[f"{kind}/head.weight"].any()


def test_an_optimisers_own_numbers_last_and_other_state_is_refused(tmp_path):
    settings = KEEP | {"client.optimizer": f"{__name__}:Counting", "client.steps": 2}
    toys.run(tmp_path / "own", settings)
    assert read_checkpoint(tmp_path / "own/checkpoint.safetensors").parts["optimizer/0"]["#steps/head.bias"] == 6
    with pytest.raises(RunError, match="Counting keeps state that belongs to no weight"):
        toys.run(tmp_path / "shared", settings, {"client.optimizer_args.shared": True})


def test_the_state_lasts_under_matched_gossip_where_a_node_keeps_its_own_order(tmp_path):
    # From one start no neuron moves, so matching must change nothing.
    gossip = KEEP | {"protocol.name": "gossip", "rounds": 2, "model.name": "mlp"}
    matched, plain = (
        toys.run(tmp_path / "a", gossip, {"strategy.aggregator": "matched"}),
        toys.run(tmp_path / "b", gossip),
    )
    torch.testing.assert_close(toys.weights(matched), toys.weights(plain))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.optimizer": "torch.optim:RMSprop", "strategy.name": "fedpnu"}, "as the mask of fedpnu needs"),
        ({"client.optimizer": "torch.optim:RMSprop", "reset.name": "head"}, "as a reset needs"),
        ({"local.name": "fednova"}, "fednova counts a client's steps from a fresh optimiser"),
        ({"strategy.aggregator": "matched"}, "matched rearranges the weights"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, KEEP, settings)
