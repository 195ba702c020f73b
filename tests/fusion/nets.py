"""Small trained networks on a small synthetic task."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

from fedalign.fusion.states import snapshot
from fedalign.seeding import seeded_globals, torch_rng

_CENTRES = torch.randn(12, 8, generator=torch_rng(0, "centres"))


def examples(count, seed):
    """Twelve clusters in four classes, so that no line separates them."""
    generator = torch_rng(seed, "examples")
    clusters = torch.randint(12, (count,), generator=generator)
    return _CENTRES[clusters] + 0.4 * torch.randn(count, 8, generator=generator), clusters % 4


TRAIN = [examples(64, seed) for seed in range(4)]
TEST = [examples(300, 99)]


def mlp(seed=0, width=12, depth=2, norm=False):
    with seeded_globals(seed, "mlp"):
        layers = []
        for inputs in [8] + [width] * (depth - 1):
            layers += [nn.Linear(inputs, width), *[nn.BatchNorm1d(width)] * norm, nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(width, 4))


@cache
def trained(seed, **shape):
    model = mlp(seed, **shape)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for inputs, labels in TRAIN * 15:
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return snapshot(model)


def loaded(state, **shape):
    model = mlp(**shape)
    model.load_state_dict(state)
    return model.eval()


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


class Branching(nn.Module):
    """Its control flow depends on the data."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, inputs):
        return self.inner(inputs if inputs.sum() > 0 else -inputs)
