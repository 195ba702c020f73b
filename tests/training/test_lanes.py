"""Several lanes on a CPU."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedalign.methods import LocalMethod
from tests import toys
from tests.methods.examples import paths


class Restless(nn.Sequential):
    """Draws from every global generator, rebinds a buffer, and keeps another that is not saved."""

    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, num_classes))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, images):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * images.mean()
            images = images + self.unsaved.add_(0.01) + random.random() * np.random.rand()
        return super().forward(images)


class HoldsAList(LocalMethod):
    def __init__(self):
        self.held = [0.0]

    def begin(self, client):
        self.held[0] = 1 + client.id / 10

    def loss(self, step, loss):
        return self.held[0] * loss


@cache
def the_same_model(num_classes):
    return toys.normalised_convnet(num_classes)


@pytest.mark.parametrize(
    "case",
    [
        toys.DEMANDING | {"data.augment": ["crop", "flip"], "barrier.every": 2} | paths("Shift", "Remembering"),
        {"model.name": f"{__name__}:Restless", "client.optimizer": "adamw", "local.name": f"{__name__}:HoldsAList"},
        {"strategy.name": "fedpfn", "local.name": ["feddyn", "l2"], "reset.name": "snr"},
    ],
    ids=["demanding", "restless", "mlp"],
)
def test_any_number_of_lanes_and_workers_gives_the_same_bytes(tmp_path, case):
    alone = toys.run(tmp_path / "alone", case)
    assert alone.summary["hardware"]["lanes"] == 1
    for lanes, workers, used in ((2, 0, 2), (9, 0, alone.metrics[0]["clients"]), (2, 2, 2)):
        result = toys.run(tmp_path / f"{lanes}-{workers}", case, {"engine.lanes": lanes, "engine.workers": workers})
        assert result.summary["hardware"]["lanes"] == used
        toys.assert_same(result, alone)


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(2, 7), st.integers(2, 5), st.integers(1, 40))
def test_lanes_agree_for_any_cohort(tmp_path_factory, seed, clients, lanes, batch_size):
    case = toys.DEMANDING | {"seed": seed, "partition.clients": clients, "client.batch_size": batch_size}
    case |= {"rounds": 1, "data.train_size": 60, "client.lr": 0.003}
    runs = [toys.run(tmp_path_factory.mktemp("run"), case, {"engine.lanes": count}) for count in (1, lanes)]
    toys.assert_same(*runs)


def test_a_factory_that_returns_one_module_gets_one_lane(tmp_path):
    runs = []
    for lanes in (1, 3):
        the_same_model.cache_clear()
        runs.append(
            toys.run(tmp_path / str(lanes), {"model.name": f"{__name__}:the_same_model", "engine.lanes": lanes})
        )
    assert runs[1].summary["hardware"]["lanes"] == 1
    toys.assert_same(*runs)


def test_the_callers_generators_are_left_alone(tmp_path):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draws()
    seed()
    toys.run(tmp_path, {"model.name": f"{__name__}:Restless", "engine.lanes": 3})
    assert draws() == expected
