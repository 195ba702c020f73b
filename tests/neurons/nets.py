"""Small models and oracles for the tests of neurons, resets and diagnostics."""

import copy

import torch
from torch import nn

from fedalign.config.model import ModelSettings
from fedalign.models import build_model
from fedalign.neurons import permute, random_permutations, trace


class Net(nn.Module):
    """A model from a function of (self, inputs) and named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return self.function(self, inputs)


def built_in(name, **settings):
    sizes = {"mlp": {"width": 6}, "resnet20": {"width": 4, "depth": 1}, "resnet18": {"width": 2, "depth": 1}}
    return build_model(ModelSettings(name=name, **sizes.get(name, {"width": 4}) | settings), (3, 18, 18), 5)


def images(count=4, shape=(3, 18, 18), seed=0):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))


def scramble(model):
    """Fresh normalisations are the same for every unit, and would hide a missed axis."""
    generator = torch.Generator().manual_seed(1)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor.add_(0.3 * torch.rand(tensor.shape, generator=generator))
    return model


def outputs(model, state, inputs):
    model = copy.deepcopy(model).double().eval()
    model.load_state_dict(state)
    with torch.no_grad():
        return model(inputs.double())


def trace_and_check(model, inputs):
    """Trace, and check in float64 that a random permutation moves weights but not the function."""
    neurons = trace(scramble(model), inputs)
    assert not any("trial" in note for note in neurons.notes), "the rules were wrong, and only the trial noticed"
    state = model.state_dict()
    orders = random_permutations(neurons, torch.Generator().manual_seed(2))
    permuted = permute(state, neurons, orders)
    for name, order in orders.items():
        tensor = neurons[name].with_role("incoming")[0].tensor
        assert torch.equal(order, order.sort().values) or not torch.equal(state[tensor], permuted[tensor])
    torch.testing.assert_close(outputs(model, permuted, inputs), outputs(model, state, inputs), rtol=1e-9, atol=1e-11)
    return neurons
