"""Ditto, FedRep, FedBABU and fine-tuning, against plain loops, and by the scores of the clients' own models."""

import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.errors import InputError, RunError
from fedalign.methods import LocalMethod
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.simulation.result import load_run
from tests import toys
from tests.strategies.plain_loop import fresh_optimizer, weighted_mean
from tests.test_docs import page, succeed  # noqa: F401  (a fixture)


def train(model, experiment, number, client, *, only="", epochs=1, lr=None, pull=None):
    """Train the parameters that begin with `only`. `pull` is Ditto's λ and global model."""
    local, federation = experiment.config.client, experiment.federation
    steps = epochs * math.ceil(federation.client_size(client, 0) / local.batch_size)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(only))
    optimizer = fresh_optimizer(model, local, lr or local.lr * local.lr_decay ** (number - 1))
    rng = numpy_rng(0, "batches", number, client)
    for inputs, labels in federation.client_batches(client, 0, batch_size=local.batch_size, steps=steps, rng=rng):
        loss = cross_entropy(model(inputs), labels)
        for own, shared in zip(model.parameters(), pull[1].parameters(), strict=True) if pull else ():
            loss = loss + pull[0] / 2 * (own - shared.detach()).square().sum()
        model.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def own_models(experiment):
    config, [name] = experiment.config, experiment.config.local.name
    server, sizes = experiment.seeded_model(), experiment.federation.client_sizes(0).tolist()
    first, own = copy.deepcopy(server), {}
    for number in range(1, config.rounds + 1):
        cohort, sent = numpy_rng(0, "cohort", number).choice(4, 2, replace=False).tolist(), []
        for client in cohort:
            model, turn = copy.deepcopy(server), (experiment, number, client)
            if name == "ditto":
                own[client] = train(own.get(client) or copy.deepcopy(first), *turn, pull=(0.5, server))
            if name == "fedrep":
                model.head = copy.deepcopy(own.get(client, first).head)
                own[client] = train(model, *turn, only="head", epochs=2)
            sent.append(train(model, *turn, only="fc" if name in ("fedrep", "fedbabu") else "").state_dict())
        server.load_state_dict(weighted_mean(sent, [sizes[client] for client in cohort]))
    for client in range(4):
        model = copy.deepcopy(own.get(client, server) if name == "ditto" else server)
        if name == "fedrep":
            model.head = own.get(client, first).head
        elif name != "ditto":
            train(model, experiment, config.rounds, client, epochs=2, lr=config.local.fedbabu.lr or config.client.lr)
        yield model


@pytest.mark.parametrize(
    "settings",
    [
        {"local.name": "ditto", "local.ditto.strength": 0.5},
        {"local.name": "fedrep", "local.fedrep.head_epochs": 2},
        {"local.name": "fedbabu", "local.fedbabu.epochs": 2, "local.fedbabu.lr": 0.01},
        {"local.name": "fine-tune", "local.fine_tune.epochs": 2},
    ],
    ids=lambda settings: settings["local.name"],
)
def test_a_run_is_scored_by_the_models_that_a_plain_loop_gives_its_clients(tmp_path, settings):
    result = toys.run(tmp_path, settings, {"strategy.fraction": 0.5, "client.lr_decay": 0.8})
    experiment, losses = Experiment(result.config), []
    for client, model in enumerate(own_models(experiment)):
        examples = experiment.federation.client_test_examples(client, 0)
        [(inputs, labels)] = experiment.data.batcher.in_order(examples, 100, torch.device("cpu"), False)
        losses.append(cross_entropy(model(inputs), labels).item())
    assert result.metrics[-1]["loss"] == pytest.approx(sum(losses) / 4, rel=1e-4)


def test_dittos_global_model_is_fedavgs_and_with_no_pull_its_own_models_train_alone(tmp_path):
    common = {"model.name": "tests.toys:normalised_convnet"}
    ditto = toys.run(tmp_path / "ditto", common, {"local.name": "ditto", "local.ditto.strength": 0})
    fedavg, alone = (toys.run(tmp_path / name, common, {"strategy.name": name}) for name in ("fedavg", "local"))
    assert ditto.model_path.read_bytes() == fedavg.model_path.read_bytes()
    own, kept = (read_checkpoint(run.path / "checkpoint.safetensors").parts for run in (ditto, alone))
    for client in range(4):
        torch.testing.assert_close(own[f"local.0/{client}"], kept[f"kept/{client}"], rtol=0, atol=0)
    for line, theirs, plain in zip(ditto.metrics, alone.metrics, fedavg.metrics, strict=True):
        assert (line["loss"], line["client_accuracy"]) == (theirs["loss"], theirs["client_accuracy"])
        assert (line["bytes_up"], line["bytes_down"]) == (plain["bytes_up"], plain["bytes_down"])


def test_fedbabus_head_keeps_its_bits_under_resets_and_neither_head_is_uploaded(tmp_path):
    settings = {"reset.name": "shrink-perturb", "strategy.aggregator": "fedadam"}
    babu, rep = (toys.run(tmp_path / name, settings, {"local.name": name}) for name in ("fedbabu", "fedrep"))
    first, last = Experiment(babu.config).seeded_model().state_dict(), toys.weights(babu)
    assert [name for name in first if first[name].equal(last[name])] == ["head.weight", "head.bias"]
    body = [tensor for name, tensor in first.items() if not name.startswith("head")]
    # Each array has a header of 128 bytes, and a masked upload is one array.
    assert babu.metrics[0]["bytes_up"] == 4 * (sum(tensor.nbytes for tensor in body) + 128)
    assert rep.metrics[0]["bytes_up"] == rep.metrics[0]["bytes_down"] == 4 * sum(one.nbytes + 128 for one in body)


class Zeroed(LocalMethod):
    def personalise(self, client):
        return {name: 0 * tensor for name, tensor in client.global_weights.items()}


class CopiesInAPhase(LocalMethod):
    def begin_phase(self, client):
        client.train_copy(client.global_weights, 1)


def test_a_method_of_ones_own_may_personalise_but_not_train_a_copy_within_a_phase(tmp_path):
    result = toys.run(tmp_path / "own", {"local.name": f"{__name__}:Zeroed", "local.personal": True, "rounds": 1})
    assert result.metrics[-1]["loss"] == pytest.approx(math.log(3))
    with pytest.raises(RunError, match="call it in `begin` or `end`"):
        toys.run(tmp_path / "phase", {"local.name": f"{__name__}:CopiesInAPhase"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local.name": ["ditto", "fedrep"]}, "ditto and fedrep each decide"),
        ({"local.name": "fine-tune", "strategy.name": "centralised"}, "has no clients"),
        ({"local.name": "fedbabu", "strategy.name": "fedpnu"}, "FedBABU freezes head.weight for the whole round"),
        ({"local.name": "fedbabu", "client.independent_init": True}, "one first classifier"),
        ({"local.name": "fedrep", "model.name": "tests.methods.test_kept_optimizer:tiny"}, "nothing but its classif"),
        ({"local.name": "fedrep", "strategy.aggregator": "matched"}, "reorders a client's units"),
        ({"local.name": f"{__name__}:Zeroed"}, "set local.personal = true"),
        ({"local.name": f"{__name__}:CopiesInAPhase", "local.personal": True}, "no method in local.name has"),
        *[
            ({"local.name": name, "privacy.noise_multiplier": 1.0}, f'the local method "{name}"')
            for name in ("ditto", "fedrep", "fedbabu", "fine-tune")
        ],
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, settings)


def test_the_manuals_commands_score_each_client(page):  # noqa: F811
    for index, command in enumerate(page("personalisation.md")):
        succeed([*command, "--out", str(index)], "barrier.every=0", "rounds=1")
        assert load_run(str(index)).metrics[-1]["client_accuracy"]["mean"] > 0
