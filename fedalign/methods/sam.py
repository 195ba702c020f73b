"""Sharpness-aware minimisation on the clients, FedSAM (Qu et al., arXiv 2206.02618)."""

import torch

from fedalign.training.hooks import LocalMethod
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class SharpnessAware(LocalMethod):
    """Takes the gradient at w + `rho`·g/‖g‖. Under a mask, g is the free entries' gradient.

    The second forward and backward pass moves no BatchNorm statistics, and draws its own dropout. Its gradient passes
    through the methods that are listed earlier.
    """

    capturable = True
    needs = Needs(private=True)

    def __init__(self, rho: float = 0.05) -> None:
        self.rho = rho

    def gradients(self, step: Step) -> None:
        ascent = [one * step.free[name] if name in step.free else one for name, one in step.gradients.items()]
        weights = [step.weights[name] for name in step.gradients]
        before = [weight.clone() for weight in weights]
        scale = self.rho / (torch.stack(torch._foreach_norm(ascent)).norm() + 1e-12)
        torch._foreach_add_(weights, torch._foreach_mul(ascent, scale))
        step.gradients = step.compute_gradients()
        # Subtracting the ascent again would leave its rounding behind.
        torch._foreach_copy_(weights, before)
