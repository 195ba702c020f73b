import torch
from fedalign.clients.terms import Wasserstein
from hypothesis import given
from hypothesis import strategies as st


def gradient_of(weight, initial):
    gradient = torch.zeros_like(weight)
    Wasserstein(0.5, {"w": initial}).add_gradient("w", weight, gradient)
    return gradient


@given(st.integers(0, 1000))
def test_wasserstein_ignores_a_permutation_and_matches_autograd(seed):
    generator = torch.Generator().manual_seed(seed)
    initial = torch.randn(4, 3, 2, 2, generator=generator)
    shuffled = initial.flatten()[torch.randperm(48, generator=generator)].view_as(initial)
    assert not gradient_of(shuffled, initial).any()

    weight = torch.randn(4, 3, 2, 2, generator=generator).requires_grad_()
    (0.5 * (weight.flatten().sort().values - initial.flatten().sort().values).square().sum()).backward()
    torch.testing.assert_close(gradient_of(weight.detach().to(memory_format=torch.channels_last), initial), weight.grad)
