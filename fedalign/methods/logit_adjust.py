"""Logit adjustment (Menon et al., arXiv 2007.07314; Ren et al., arXiv 2007.10740)."""

import torch
from torch import Tensor

from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class LogitAdjust(LocalMethod):
    """In training only, adds τ·log πₖ to the logits, so that the model need not learn the client's class shares πₖ.

    Args:
        tau: τ. With 0 it does nothing.
        smoothing: Examples added to each class's count, so that an absent class has a share. The papers add none.
    """

    capturable = True
    needs = Needs(private=True)

    def __init__(self, tau: float = 1.0, smoothing: float = 0.01) -> None:
        self.tau, self.smoothing = tau, smoothing

    def begin(self, client: ClientContext) -> State:
        counts = client.class_counts + self.smoothing
        return {
            "shift": self.tau * (counts / counts.sum()).log(),
            "absent": self.tau * (self.smoothing / counts.sum()).log(),
        }

    def logits(self, step: Step, logits: Tensor) -> Tensor:
        shift = step.context["shift"]
        # A language model may have more logits than its tokeniser has ids.
        if spare := logits.shape[-1] - len(shift):
            shift = torch.cat([shift, step.context["absent"].expand(spare)])
        return logits + shift
