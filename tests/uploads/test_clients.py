"""Stragglers, attacks, FedNova and MOON, against their definitions in plain PyTorch."""

import copy
from collections import Counter

import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from fedalign.clients.attackers import attackers, with_flipped_labels
from fedalign.errors import InputError
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.training.lane import LaneTask
from tests import texts, toys
from tests.uploads.test_packing import first_weights

KEPT = {"rounds": 1, "output.keep_clients": True}
FULL_BATCH = {"client.batch_size": 120, "client.steps": 3, "client.momentum": 0, "client.weight_decay": 0}


def deltas(run):
    start = first_weights()
    return {
        client: torch.cat([(state[name] - start[name]).flatten() for name in start])
        for client, state in (toys.client_weights(run) | {"global": toys.weights(run)}).items()
    }


def shares():
    sizes = torch.tensor(Experiment(toys.config()).federation.client_sizes(0))
    return sizes / sizes.sum()


def examples_of(experiment, client):
    batches = experiment.federation.client_batches(client, 0, batch_size=120, steps=1, rng=numpy_rng(0))
    return next(iter(batches))


def descend(model, loss):
    for _ in range(3):
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data -= 0.03 * gradient


def test_a_share_of_each_cohort_takes_a_uniform_part_of_its_steps(tmp_path):
    settings = {"partition.clients": 10, "strategy.fraction": 0.8, "stragglers.share": 0.5, "client.steps": 4}
    rounds = [dict(line["steps_by_client"]) for line in toys.run(tmp_path / "a", settings, {"rounds": 15}).metrics]
    late = [{client: steps for client, steps in one.items() if steps < 4} for one in rounds]
    assert {(len(one), len(short)) for one, short in zip(rounds, late, strict=True)} == {(8, 4)}
    counts = Counter(steps for short in late for steps in short.values())
    assert counts.keys() == {1, 2, 3} and min(counts.values()) >= 10
    assert set().union(*late) == set(range(10))
    # Another strategy has the same stragglers, whoever drops out.
    [line] = toys.run(
        tmp_path / "b", settings, {"rounds": 1, "strategy.name": "fedpfn", "strategy.dropout": 0.5}
    ).metrics
    assert line["dropped"] and dict(line["steps_by_client"]).items() < rounds[0].items()


@pytest.mark.parametrize(
    ("optimizer", "beta"), [("sgd", 0.9), ("adam", 0.0), ("torch.optim:SGD", 0.9), ("torch.optim:Adam", 0.0)]
)
def test_fednova_normalises_by_the_steps_that_stragglers_took(tmp_path, optimizer, beta):
    run = toys.run(tmp_path, KEPT, {"local.name": "fednova", "stragglers.share": 0.5, "client.optimizer": optimizer})
    steps, sent = dict(run.metrics[0]["steps_by_client"]), deltas(run)
    work = torch.tensor([sum(beta**age for k in range(steps[one]) for age in range(k + 1)) for one in range(4)])
    expected = shares() @ work * sum(shares()[client] * sent[client] / work[client] for client in range(4))
    torch.testing.assert_close(sent["global"], expected)
    assert not torch.allclose(expected, sum(shares()[client] * sent[client] for client in range(4)), atol=1e-4)


def test_fednova_allows_for_fedpnus_fresh_optimiser_half_way(tmp_path):
    settings = {"local.name": "fednova", "strategy.name": "fedpnu", "stragglers.share": 0.5, "client.steps": 4}
    run = toys.run(tmp_path, KEPT, settings)
    # At momentum 0.9, a half of one step moves a weight by 1, and one of two by 1 + 1.9.
    moved, sent = {1: 1, 2: 1 + 1, 3: 2.9 + 1, 4: 2.9 + 2.9}, deltas(run)
    work = torch.tensor([moved[steps] for _, steps in run.metrics[0]["steps_by_client"]])
    expected = shares() @ work * sum(shares()[client] * sent[client] / work[client] for client in range(4))
    torch.testing.assert_close(sent["global"], expected, rtol=0, atol=1e-6)


def test_fednova_with_equal_steps_is_fedavg(tmp_path):
    runs = [toys.run(tmp_path / name, {"client.steps": 2, "local.name": name}) for name in ("none", "fednova")]
    toys.assert_same(*runs)


def test_under_privacy_each_client_straggles_by_its_own_coin(tmp_path):
    pytest.importorskip("dp_accounting")
    private = {"privacy.noise_multiplier": 1.0, "privacy.clip": 0.1, "data.normalize": False, "client.steps": 2}
    private["privacy.public_data"] = True
    lines = toys.run(tmp_path / "a", private, {"stragglers.share": 0.5, "upload.name": "top-k", "rounds": 6}).metrics
    assert len({sum(steps == 1 for _, steps in line.get("steps_by_client", [])) for line in lines}) > 1
    with pytest.raises(InputError, match=r"(?s)RandomK\" does not declare.*\"alie\" lets one client"):
        toys.run(tmp_path / "b", private, {"attack.name": "alie", "upload.name": "tests.uploads.parts:RandomK"})


def test_moon_equals_a_plain_loop(tmp_path):
    settings = FULL_BATCH | {"local.name": "moon", "local.moon.mu": 20, "local.moon.temperature": 0.2, "rounds": 2}
    experiment = Experiment(toys.config(settings))
    server, last = experiment.seeded_model(), {}

    def features(model, inputs):
        return model.fc2(model.fc1(inputs.flatten(1)).relu()).relu()

    def train(client):
        model, (inputs, labels) = copy.deepcopy(server), examples_of(experiment, client)
        targets = [features(one, inputs).detach() for one in (server, last.get(client, server))]

        def loss():
            cosines = torch.stack([cosine_similarity(features(model, inputs), target) for target in targets], 1)
            return cross_entropy(model(inputs), labels) + 20 * cross_entropy(cosines / 0.2, torch.zeros_like(labels))

        descend(model, loss)
        return model

    for _ in range(2):
        last = {client: train(client) for client in range(4)}
        states = [model.state_dict() for model in last.values()]
        mean = {name: sum(p * one[name] for p, one in zip(shares(), states, strict=True)) for name in states[0]}
        server.load_state_dict(mean)
    torch.testing.assert_close(toys.weights(toys.run(tmp_path, settings)), mean)


def test_a_reset_leaves_moons_last_models_as_they_were_trained(tmp_path):
    run = toys.run(tmp_path, KEPT, {"local.name": "moon", "reset.name": "shrink-perturb", "reset.every": 1})
    assert "reset" in run.metrics[0]
    kept = read_checkpoint(tmp_path / "checkpoint.safetensors").under("local.0")
    for client, trained in toys.client_weights(run).items():
        torch.testing.assert_close(kept[str(client)], trained, rtol=0, atol=0)


def test_moon_and_label_flipping_run_on_text(tmp_path):
    text = texts.GPT | {"data.name": "tests.texts:counting", "data.tokens": True, "rounds": 2, "client.steps": 2}
    changes = [{}, {"local.name": "moon"}, {"attack.name": "label-flip", "attack.share": 0.5}]
    losses = [toys.run(tmp_path / str(index), text, one).metrics[-1]["loss"] for index, one in enumerate(changes)]
    assert len(set(losses)) == 3


@pytest.mark.parametrize(
    ("settings", "forge"),
    [
        ({"attack.name": "sign-flip"}, lambda honest: -honest.mean(0)),
        ({"attack.name": "sign-flip", "attack.strength": 4}, lambda honest: -4 * honest.mean(0)),
        ({"attack.name": "alie"}, lambda honest: honest.mean(0) + 1.5 * honest.std(0)),
    ],
    ids=["sign-flip", "strong", "alie"],
)
def test_an_attacker_sends_its_forgery_of_the_honest_deltas(tmp_path, settings, forge):
    clean, run = deltas(toys.run(tmp_path / "clean", KEPT)), toys.run(tmp_path / "attacked", KEPT, settings)
    [attacker] = run.metrics[0]["attackers"]
    clean[attacker] = forge(torch.stack([clean[client] for client in range(4) if client != attacker]))
    clean["global"] = sum(shares()[client] * clean[client] for client in range(4))
    torch.testing.assert_close(deltas(run), clean)


def test_attackers_with_no_honest_update_to_go_by_send_none(tmp_path):
    run = toys.run(tmp_path, {"attack.name": "alie", "attack.share": 1, "rounds": 1})
    torch.testing.assert_close(toys.weights(run), first_weights(), rtol=0, atol=0)


def test_only_attackers_train_on_flipped_labels(tmp_path):
    run = toys.run(tmp_path, KEPT, FULL_BATCH, {"attack.name": "label-flip", "attack.share": 0.5})
    experiment, lying = Experiment(run.config), run.metrics[0]["attackers"]
    assert len(lying) == 2
    for client, trained in toys.client_weights(run).items():
        model, (inputs, labels) = experiment.seeded_model(), examples_of(experiment, client)
        labels = 2 - labels if client in lying else labels
        descend(model, lambda: cross_entropy(model(inputs), labels))  # noqa: B023
        torch.testing.assert_close(trained, dict(model.state_dict()))


def test_flipping_covers_the_class_counts_and_spares_positions_without_a_target():
    batch = torch.zeros(1, 3), torch.tensor([[0, 3, -100]])
    task = with_flipped_labels(LaneTask(0, 1, 0, 1, {}, lambda steps: [batch], lambda: torch.arange(5), 1, 0.1), 5)
    assert next(task.batches(1))[1].tolist() == [[4, 1, -100]]
    assert task.class_counts().tolist() == [4, 3, 2, 1, 0]


def test_attackers_follow_from_the_seed_and_not_the_attack():
    def chosen(name="alie", share=0.2, seed=0):
        return attackers(toys.config({"attack.name": name, "attack.share": share, "seed": seed}), 50)

    assert len(chosen()) == 10 and chosen() == chosen("label-flip") != chosen(seed=1)
    assert chosen() < chosen(share=0.3)
    assert not chosen(share=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack.name": "alie", "attack.share": 0.1}, "of 4 clients is no client"),
        ({"stragglers.share": 0.1}, "round's 4 clients is no client"),
        ({"attack.name": "label-flip", "data.task": "regression"}, "label-flip.* needs classes"),
        ({"local.name": "fednova", "strategy.aggregator": "median"}, "cannot follow another aggregator"),
        ({"local.name": ["fedacg", "fednova"]}, "which fedacg uses; list fednova before it"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, settings)


@pytest.mark.parametrize("setting", [{"upload.name": "top-k"}, {"attack.name": "alie", "attack.share": 0.25}])
def test_a_codec_or_a_forgery_among_clients_that_send_nothing_is_warned_of(tmp_path, setting):
    alone = {"strategy.name": "local", "rounds": 1}
    with pytest.warns(UserWarning, match=f"{next(iter(setting))} does nothing, since the clients keep every weight"):
        run = toys.run(tmp_path / "set", alone, setting)
    assert run.model_path.read_bytes() == toys.run(tmp_path / "plain", alone).model_path.read_bytes()
