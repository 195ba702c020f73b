"""A model with its resets, and activation counts made to order."""

import torch
from torch import nn

from fedalign.config.loading import load_config
from fedalign.neurons import ActivationCounter, trace
from fedalign.resets import Resets
from tests.neurons.nets import images, scramble


def one_layer(units=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 18 * 18, units), nn.ReLU(), nn.Linear(units, 2))


class Rig:
    def __init__(self, make_model, reset, **options):
        torch.manual_seed(0)
        self.inputs = images(8)
        self.initial = make_model().state_dict()
        self.model = scramble(make_model()).eval()
        self.state = self.model.state_dict()
        settings = load_config({"reset": reset}).reset
        self.resets = Resets(settings, make_model, self.inputs, self.initial, **{"seed": 0} | options)

    @property
    def neurons(self):
        return trace(self.model, self.inputs)

    def measured(self):
        counter = ActivationCounter(self.model, self.inputs)
        counter(self.inputs)
        return counter.take()

    def apply(self, round=1, counts=None, **options):
        return self.resets.apply(round, self.state, counts or self.measured(), **{"ends_task": True} | options)

    def chosen(self, round, counts):
        """The units of `one_layer` that are reset."""
        cleared = self.apply(round, counts).cleared
        return cleared["1.bias"].nonzero().flatten().tolist() if cleared else []


def counts(fired=None, magnitude=None, examples=100):
    """Sums for `one_layer`."""
    return {
        "examples": torch.tensor([examples], dtype=torch.float64),
        "fired/1": torch.tensor(fired or [examples] * len(magnitude), dtype=torch.float64),
        "magnitude/1": examples * torch.tensor(magnitude or fired, dtype=torch.float64),
    }
