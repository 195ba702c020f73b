"""Samplers: power-of-choice against a plain loop, and a sampler of one's own."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import Sampler
from tests import toys
from tests.methods.test_kept_optimizer import client_batches
from tests.methods.test_personal_methods import train
from tests.strategies.plain_loop import weighted_mean

CHOICE = {"strategy.sampler": "power-of-choice", "strategy.fraction": 0.25, "partition.clients": 8}


def test_the_candidates_with_the_highest_loss_train_and_all_of_them_download(tmp_path):
    result = toys.run(tmp_path, CHOICE, {"strategy.candidates": 5})
    experiment = Experiment(result.config)
    server, sizes = experiment.seeded_model(), experiment.federation.client_sizes(0)

    def loss(client):
        inputs, labels = map(torch.cat, zip(*client_batches(experiment, 0, client), strict=True))
        return cross_entropy(server(inputs), labels).item()

    for number in (1, 2, 3):
        drawn = numpy_rng(0, "candidates", number).choice(8, 5, replace=False, p=sizes / sizes.sum()).tolist()
        chosen = sorted(drawn, key=loss)[-2:]
        models = [train(copy.deepcopy(server), experiment, number, client).state_dict() for client in chosen]
        server.load_state_dict(weighted_mean(models, sizes[chosen].tolist()))
    torch.testing.assert_close(toys.weights(result), dict(server.state_dict()), rtol=1e-4, atol=2e-5)
    size = sum(tensor.nbytes + 128 for tensor in server.state_dict().values())
    assert {(line["bytes_down"], line["bytes_up"]) for line in result.metrics} == {(5 * size, 2 * size)}


class InTurn(Sampler):
    def __init__(self, first=0):
        self.first = first

    def sample(self, state, request):
        return [request.candidates[self.first + state.number - 1]]


def test_a_sampler_of_ones_own_gets_its_arguments(tmp_path):
    settings = {"strategy.sampler": f"{__name__}:InTurn", "strategy.sampler_args.first": 1, "output.keep_clients": True}
    assert list(toys.client_weights(toys.run(tmp_path, settings))) == [3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy.fraction": 1}, "no choice when every client trains"),
        ({"strategy.candidates": 1}, "2 clients train in each round"),
        ({"strategy.candidates": 9}, "there are 8 clients"),
        ({"privacy.noise_multiplier": 1.0}, "join by its own coin"),
        ({"strategy.sampler": "collections:Counter"}, "is not a fedalign.strategies.Sampler"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, CHOICE, settings)
