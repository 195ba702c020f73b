"""Settings and plug-ins for the tests of privacy."""

import torch
from torch import nn

from fedalign.methods import LocalMethod, Needs
from fedalign.strategies import Aggregator, FedPFN

SECRET = {"privacy.noise_multiplier": 0.5, "privacy.clip": 0.05, "strategy.fraction": 0.6, "data.normalize": False}
PRIVATE = SECRET | {"privacy.public_data": True}
ADAPTIVE = {"privacy.clip": "adaptive", "privacy.count_noise": 1.0}


class Undeclared(LocalMethod):
    def loss(self, step, loss):
        return 2 * loss


class Declared(Undeclared):
    needs = Needs(private=True)


class Collecting(LocalMethod):
    needs = Needs(private=True)

    def collect(self, server, reply):
        pass


class Keeping(LocalMethod):
    needs = Needs(private=True)
    keeps_local = ("fedper",)


class Personal(LocalMethod):
    needs = Needs(private=True)

    def personalise(self, client):
        return client.train_copy(client.global_weights, 1)


class Broken(LocalMethod):
    """Makes the update of the client `only` NaN, or every client's."""

    needs = Needs(private=True)

    def __init__(self, only=None):
        self.only = only

    def begin(self, client):
        return {"factor": torch.tensor(torch.nan if self.only in (None, client.id) else 1.0)}

    def loss(self, step, loss):
        return loss * step.context["factor"]


class OwnMean(Aggregator):
    def finish(self, current):
        return current.mean_state()


class Prying(OwnMean):
    needs = Needs(private=True)

    def finish(self, current):
        assert (current.cohort, current.accepted, current.mean_metrics()) == ([], 0, {})
        return super().finish(current)


class OwnMask(FedPFN):
    def mask(self, server_round):
        return super().mask(1)


class Counting(nn.Linear):
    """Keeps a trace of its inputs in a buffer that no checkpoint has."""

    def __init__(self, num_classes):
        super().__init__(36, num_classes)
        self.register_buffer("trace", torch.zeros(()), persistent=False)

    def forward(self, images):
        self.trace += images.mean()
        return super().forward(images.flatten(1))


def reset(step):
    pass
