"""Anchors: their form, a plain loop from independent starts, gossip, and a Flower app of one's own."""

import math

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from torch import nn
from torch.nn.functional import cross_entropy

from fedalign.clients import apply_mask
from fedalign.clients.messages import mask_entries
from fedalign.errors import InputError
from fedalign.masks import Anchors
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.simulation.engines.local import claim_identity
from fedalign.strategies import Anchored
from tests import toys
from tests.methods.test_kept_optimizer import client_batches
from tests.strategies.plain_loop import fresh_optimizer, weighted_mean
from tests.strategies.test_own_apps import ShufflingGrid, make_model

APART = {"strategy.name": "anchored", "client.independent_init": True, "model.norm": "layer", "model.depth": 2}
ANCHORS = Anchored(mask_layers=["fc1", "fc2"]).anchors


def holds_anchors(state, anchors=ANCHORS):
    placed = anchors.placed(state)
    return placed and all(toys.bits(state[name]).equal(toys.bits(weight)) for name, weight in placed.items())


@pytest.mark.parametrize(("shape", "count"), [((2000, 64), 8), ((2000, 3, 3, 3), 3), ((4000, 3), 2)])
def test_each_neuron_has_its_share_of_anchors_at_the_expected_norm(shape, count):
    anchors = Anchors(1, 0.125, norm=5.0)
    zeros = {"weight": torch.zeros(shape), "bias": torch.zeros(9), "narrow": torch.zeros(9, 2)}
    [frozen], [values] = anchors.frozen(zeros).values(), anchors.placed(zeros).values()
    assert frozen.equal(values != 0)
    assert (frozen.flatten(1).sum(1) == count).all()
    assert frozen.float().mean(0).flatten().tolist() == pytest.approx(
        [count / frozen[0].numel()] * frozen[0].numel(), abs=0.03
    )
    assert values.flatten(1).square().sum(1).mean().sqrt().item() == pytest.approx(5, rel=0.03)
    assert (values[frozen].abs() < 5 / math.sqrt(count)).float().mean().item() == pytest.approx(0.683, abs=0.02)


def test_independent_starts_against_a_plain_loop(tmp_path):
    result = toys.run(tmp_path, APART)
    experiment = Experiment(result.config)
    models = [experiment.seeded_model("client", client) for client in range(4)]
    frozen, values = ANCHORS.frozen(models[0].state_dict()), ANCHORS.placed(models[0].state_dict())

    def anchor(model):
        for name, mask in frozen.items():
            model.get_parameter(name).data[mask] = values[name][mask]

    for number in (1, 2, 3):
        for client, model in enumerate(models):
            optimizer = fresh_optimizer(model, result.config.client, 0.03)
            anchor(model)
            for inputs, labels in client_batches(experiment, number, client):
                optimizer.zero_grad()
                cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                anchor(model)
        mean = weighted_mean([one.state_dict() for one in models], experiment.federation.client_sizes(0).tolist())
        for model in models:
            model.load_state_dict(mean)
    torch.testing.assert_close(toys.weights(result), mean, rtol=1e-4, atol=2e-5)
    free = sum(tensor.numel() for tensor in mean.values()) - sum(mask.sum() for mask in frozen.values())
    for line in result.metrics:
        assert line["bytes_up"] == 4 * (4 * free + 128)
        assert line["bytes_down"] == 4 * sum(tensor.nbytes + 128 for tensor in mean.values())


@pytest.mark.parametrize(
    "more",
    [
        {"reset.name": "shrink-perturb", "strategy.aggregator": "nesterov", "client.keep_optimizer": True},
        {"protocol.name": "gossip", "protocol.rescale": True, "client.keep_optimizer": True},
    ],
    ids=["server", "gossip"],
)
def test_anchors_keep_their_bits_and_engines_lanes_and_a_resume_agree(tmp_path, more):
    whole = toys.run(tmp_path / "whole", APART, more)
    toys.run(tmp_path / "parts", APART, more, {"rounds": 2, "engine.lanes": 3})
    toys.assert_same(whole, toys.run(tmp_path / "parts", APART, more, {"engine.workers": 2}, resume=True))
    parts = read_checkpoint(whole.path / "checkpoint.safetensors").parts
    models = [state for key, state in parts.items() if key == "model" or key.startswith("protocol/")]
    assert len(models) == (5 if "protocol.name" in more else 1)
    assert all(map(holds_anchors, [toys.weights(whole), *models]))


def test_a_flower_app_of_ones_own_may_start_from_its_own_weights():
    strategy = Anchored(mask_layers=["0"])
    result = strategy.start(ShufflingGrid(), ArrayRecord(make_model().state_dict()), 2)
    assert holds_anchors(result.arrays.to_torch_state_dict(), strategy.anchors)

    claim_identity()
    model, message = nn.Sequential(nn.Linear(6, 8)), RecordDict({"c": ConfigRecord(mask_entries(strategy.anchors))})
    apply_mask(torch.optim.SGD(model.parameters()), model, Message(message, 2, "train"))
    assert holds_anchors(model.state_dict(), strategy.anchors)


def test_loaded_weights_are_never_overwritten(tmp_path):
    settings = {"strategy.name": "anchored", "rounds": 1}
    start = {"model.init": str(toys.run(tmp_path / "first", settings).model_path)}
    assert holds_anchors(toys.weights(toys.run(tmp_path / "same", settings, start)))
    with pytest.raises(InputError, match=r"would overwrite the loaded weights of fc1\.weight"):
        toys.run(tmp_path / "other", settings, start, {"seed": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy.aggregator": "matched"}, "matched aggregator would reorder"),
        ({"strategy.mask_layers": "head"}, "for anchors in hidden layers: 'head' matches no parameter"),
        ({"model.name": "tests.methods.test_kept_optimizer:tiny"}, "the model trains none"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, {"strategy.name": "anchored"}, settings)
