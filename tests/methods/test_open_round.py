"""What a method may decide for each client, held to a plain loop: its steps, rate, batches and weight."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, one_hot

from fedalign.config.identity import effective_settings, signature
from fedalign.errors import InputError, RunError
from fedalign.methods import LocalMethod, Needs
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import accepting
from tests import toys
from tests.methods.examples import paths

SGD = {"client.momentum": 0, "client.weight_decay": 0, "client.lr": 0.1, "rounds": 2}


def plain_loop(config, loss_of, steps_of=lambda client: 2, rate_of=lambda client: 0.1, nova=False, without=()):
    """Returns the final weights, and the last round's mean loss."""
    experiment = Experiment(config)
    server, federation = experiment.seeded_model(), experiment.federation
    sizes = {client: size for client, size in enumerate(federation.client_sizes(0).tolist()) if client not in without}
    weights = {client: size / sum(sizes.values()) for client, size in sizes.items()}
    mean_steps = sum(weight * steps_of(client) for client, weight in weights.items())
    for number in range(1, config.rounds + 1):
        start, total = copy.deepcopy(server), 0
        for client, weight in weights.items():
            model, losses = copy.deepcopy(start), []
            optimizer = torch.optim.SGD(model.parameters(), rate_of(client))
            rng = numpy_rng(config.seed, "batches", number, client)
            for inputs, labels in federation.client_batches(client, 0, batch_size=8, steps=steps_of(client), rng=rng):
                optimizer.zero_grad()
                (loss := loss_of(model, start, client, inputs, labels)).backward()
                optimizer.step()
                losses += [loss.item()] * len(labels)
            total += weight * np.mean(losses)
            scale = weight * (mean_steps / steps_of(client) if nova else 1)
            for ours, theirs, first in zip(server.parameters(), model.parameters(), start.parameters(), strict=True):
                ours.data += scale * (theirs.data - first.data)
    return dict(server.state_dict()), total


def lying(model, start, client, inputs, labels):
    return cross_entropy(model(0.9 * inputs), 2 - labels if client == 1 else labels)


SLOW = {"steps_of": lambda client: 1 + client % 3, "rate_of": lambda client: 0.1 * (1 + client / 4)}


def test_each_client_takes_its_own_steps_rate_and_batches_and_the_log_says_so(tmp_path):
    result = toys.run(tmp_path, SGD, paths("Slow"))
    expected, loss = plain_loop(result.config, lying, **SLOW)
    torch.testing.assert_close(toys.weights(result), expected)
    line = result.metrics[-1]
    assert line["train_loss"] == pytest.approx(loss, rel=1e-5)
    assert line["steps_by_client"] == [[0, 1], [1, 2], [2, 3], [3, 1]]
    assert [lr for _, lr in line["lr_by_client"]] == pytest.approx([0.1, 0.125, 0.15, 0.175])


def test_labels_may_become_probabilities(tmp_path):
    def mixed(model, start, client, inputs, labels):
        logits = model(0.7 * inputs + 0.3 * inputs.flip(0))
        return cross_entropy(logits, 0.7 * one_hot(labels, 3) + 0.3 * one_hot(labels.flip(0), 3))

    result = toys.run(tmp_path, SGD, paths("Mixup"), {"client.steps": 2})
    torch.testing.assert_close(toys.weights(result), plain_loop(result.config, mixed)[0])
    assert "steps_by_client" not in result.metrics[-1]


def test_features_are_the_classifiers_input(tmp_path):
    def near(model, start, client, inputs, labels):
        own, target = (nn.Sequential(*list(one.children())[:-1])(inputs) for one in (model, start))
        return cross_entropy(model.head(own), labels) + 5 * (own - target.detach()).square().mean()

    result = toys.run(tmp_path / "a", SGD, paths("NearGlobalFeatures"), {"client.steps": 2})
    torch.testing.assert_close(toys.weights(result), plain_loop(result.config, near)[0])
    plain = toys.weights(toys.run(tmp_path / "b", SGD, {"client.steps": 2}))
    assert not torch.allclose(toys.weights(result)["fc1.weight"], plain["fc1.weight"])


class Poisons(LocalMethod):
    def loss(self, step, loss):
        return loss * float("nan") if self.poisoned else loss

    def begin(self, client):
        self.poisoned = client.id == 2


@pytest.mark.parametrize("memory", [1 << 40, 1], ids=["held", "spilt"])
def test_weights_sum_to_one_over_the_replies_that_are_accepted(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(accepting, "memory_bytes", lambda: memory)
    methods = {"local.name": [*paths("Slow", "Nova")["local.name"], f"{__name__}:Poisons"]}
    result = toys.run(tmp_path, SGD, methods)
    assert [entry["client"] for entry in result.metrics[-1]["rejected"]] == [2]
    torch.testing.assert_close(
        toys.weights(result), plain_loop(result.config, lying, **SLOW, nova=True, without=[2])[0]
    )


def test_the_new_hooks_agree_across_workers_lanes_and_a_resume(tmp_path):
    settings = (
        toys.DEMANDING | paths("Slow", "NearGlobalFeatures", "Nova", then=["scaffold"]) | {"partition.clients": 6}
    )
    toys.run(tmp_path / "parts", settings, {"rounds": 2, "engine.lanes": 3})
    resumed = toys.run(tmp_path / "parts", settings, {"engine.workers": 2}, resume=True)
    toys.assert_same(resumed, toys.run(tmp_path / "whole", settings))


class Mistaken(LocalMethod):
    def __init__(self, fault):
        self.fault = fault

    def configure(self, server, task):
        values = {"no steps": ("steps", 0), "part": ("steps", 1.5), "epochs": ("epochs", 2), "rate": ("lr", -1)}
        if self.fault in values:
            setattr(task, *values[self.fault])
        task.config |= {"entry": {"lr": {}}, "momentum": {"momentum": 0.5}}.get(self.fault, {})
        return {"steps": 1} if self.fault == "returns" else None

    def batch(self, step, inputs, labels):
        if self.fault == "early":
            step.features.sum()
        return (inputs, labels[1:]) if self.fault == "batch" else (inputs, labels)

    def loss(self, step, loss):
        return loss + step.features.sum() * 0


class Undeclared(Mistaken):
    needs = Needs()


class Headless(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(36, 5)
        self.classes = nn.Parameter(torch.randn(num_classes, 5))

    def forward(self, images):
        return linear(super().forward(images.flatten(1)), self.classes)


@pytest.mark.parametrize(
    ("fault", "more", "message"),
    [
        ("no steps", {}, '"steps" as a whole number of 1 or more; it sent 0'),
        ("part", {}, "it sent 1.5"),
        ("rate", {}, '"lr" of 0 or more; it sent -1'),
        ("epochs", {}, "no attribute 'epochs'"),
        ("entry", {}, r"cannot carry config\['lr'\]"),
        ("momentum", {}, r"config\['momentum'\], which nothing reads"),
        ("returns", {}, "configure returned a value"),
        ("batch", {}, "must return the inputs and as many labels"),
        ("early", {}, "follows the `batch` hooks"),
        ("", {"local.name": f"{__name__}:Undeclared"}, r"Needs\(features=True\)"),
        ("", {"model.name": f"{__name__}:Headless"}, "3 logits do not come from such a layer"),
    ],
)
def test_a_choice_that_cannot_be_obeyed_fails_the_run(tmp_path, fault, more, message):
    with pytest.raises((RunError, AttributeError), match=message):
        toys.run(tmp_path, {"local.name": f"{__name__}:Mistaken", "local.args.fault": fault}, more)


def test_a_preset_is_its_method_at_the_end_of_the_list(tmp_path):
    preset, listed = {"local.name": "centre", "strategy.name": "feddyn"}, {"local.name": ["centre", "feddyn"]}
    assert signature(toys.config(preset)) == signature(toys.config(listed))
    assert signature(toys.config(listed)) != signature(toys.config({"local.name": ["feddyn", "centre"]}))
    toys.run(tmp_path / "parts", preset, {"rounds": 2, "engine.state_mb": 0})
    toys.assert_same(toys.run(tmp_path / "parts", listed, resume=True), toys.run(tmp_path / "whole", preset))


def test_two_penalties_add_up(tmp_path):
    both = {"local.name": ["l2", "fedprox"], "local.l2.strength": 0.1, "local.fedprox.mu": 0.6, "rounds": 1}
    # In the first round, the proximal term pulls towards the first weights.
    same = both | {"local.name": ["l2", "l2-init"], "local.l2_init.strength": 0.3}
    torch.testing.assert_close(*(toys.weights(toys.run(tmp_path / str(id(one)), one)) for one in (both, same)))
    assert effective_settings(toys.config(same)) != effective_settings(toys.config(same, {"local.l2.strength": 0.2}))
    with pytest.raises(InputError, match=r"local\.l2\.layers: 'conv' matches no"):
        toys.run(tmp_path / "refused", both, {"local.l2.layers": "conv"})
