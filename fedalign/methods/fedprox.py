"""FedProx (Li et al., arXiv 1812.06127)."""

from fedalign.training.hooks import LocalMethod
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class FedProx(LocalMethod):
    """Adds the proximal term (`mu` / 2)·‖w − w_global‖² to the local loss."""

    capturable = True
    needs = Needs(private=True)

    def __init__(self, mu: float = 0.01) -> None:
        self.mu = mu

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            gradient.add_(step.weights[name] - step.global_weights[name], alpha=self.mu)
