"""State that a user's strategy or part keeps on plain attributes survives a resume, or stops it by name."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower

from fedalign.errors import RunError
from fedalign.strategies import Aggregator, FedPFN, Gossip
from tests import toys
from tests.strategies.test_decisions import using


class Thawing(FedPFN):
    def prepare(self, state):
        self.mask_ratio *= 0.5
        return state


class Remembering(Aggregator):
    def __init__(self):
        self.round, self.recent, self.counts = 0, deque(maxlen=2), defaultdict(int)
        self.layer, self.table = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), {"hook": lambda: None}
        self.layer.weight.fill_(1)

    def begin(self, current):
        # No checkpoint can hold this, and none needs to.
        self.current = current
        return {}

    def finish(self, current):
        self.round += 1
        self.recent.append(self.current.mean_change())
        self.counts[self.round % 2] += np.float32(1)
        self.layer.weight.mul_(0.9)
        rate = float(self.layer.weight) / self.round / float(self.counts[1])
        return current.moved_by({name: rate * sum(one[name] for one in self.recent) for name in current.start})


class Halfway(flower.FedAvg):
    previous = None

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        older, self.previous = self.previous or arrays, arrays
        pairs = {name: (arrays[name].numpy() + older[name].numpy()) / 2 for name in arrays}
        return type(arrays)({name: torch.from_numpy(one) for name, one in pairs.items()}), metrics


class Alternating(Gossip):
    def begin(self, current):
        self.rescale = not self.rescale
        super().begin(current)


class Drawing(Aggregator):
    def __init__(self):
        self.rng = random.Random(0)

    def finish(self, current):
        return current.moved_by({name: self.rng.random() * one for name, one in current.mean_change().items()})


@pytest.mark.parametrize(
    "settings",
    [
        using(Thawing),
        using(Halfway),
        {"strategy.aggregator": f"{__name__}:Remembering"},
        {"protocol.name": f"{__name__}:Alternating"},
    ],
    ids=["strategy", "flower", "aggregator", "protocol"],
)
def test_a_run_resumed_twice_is_the_whole_run(tmp_path, settings):
    for rounds in (1, 2, 3):
        resumed = toys.run(tmp_path / "parts", settings, {"rounds": rounds}, resume=rounds > 1)
    toys.assert_same(resumed, toys.run(tmp_path / "whole", settings))


def test_state_that_no_checkpoint_can_hold_stops_the_resume_by_name(tmp_path):
    settings = {"strategy.aggregator": f"{__name__}:Drawing"}
    before = toys.run(tmp_path, settings, {"rounds": 1}).model_path.read_bytes()
    with pytest.raises(RunError, match=r"cannot resume, because Drawing\.rng lasts from round to round"):
        toys.run(tmp_path, settings, resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == before
