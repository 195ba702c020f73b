"""The objective: how a model and a batch become logits, a loss and a count of right answers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


class Objective:
    """Classification by cross-entropy. Training, scoring, barriers, matching and diagnostics all go through it.

    A model that needs another loss, or returns more than its logits, carries a subclass as its attribute `objective`.

    >>> model, inputs, labels = nn.Identity(), torch.tensor([[0.0, 0.0], [0.0, 9.0]]), torch.tensor([1, 1])
    >>> objective = objective_of(model)
    >>> round(objective(model, inputs, labels).item(), 3), objective.correct(inputs, labels).tolist()
    (0.347, [False, True])
    """

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The loss of one forward pass."""
        return self.loss(self.logits(model(inputs)), labels, reduction)

    def logits(self, output: Any) -> Tensor:
        """The logits in a model's `output`, in float32 or wider."""
        return output.float() if isinstance(output, Tensor) and output.dtype != torch.float64 else output

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The examples' losses, reduced as in PyTorch: "mean", "sum" or "none"."""
        return cross_entropy(logits, labels, reduction=reduction)

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """True for each right answer. An output that is not a number is wrong."""
        return (logits.argmax(dim=1) == labels) & ~logits.isnan().any(dim=1)


_CLASSIFICATION = Objective()


def objective_of(model: nn.Module) -> Objective:
    """The objective that `model` carries, or else classification."""
    own = getattr(model, "objective", None)
    return own if isinstance(own, Objective) else _CLASSIFICATION
