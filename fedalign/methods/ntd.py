"""Not-true distillation, FedNTD (Lee et al., arXiv 2106.03097)."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from fedalign.training.hooks import LocalMethod
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class NotTrueDistillation(LocalMethod):
    """Adds β·T²·KL(global ‖ local) to the loss, with both softmaxes over the classes other than the label.

    The global model's logits cost a second forward pass.

    Args:
        beta: β. With 0 it does nothing.
        temperature: T, which divides both models' logits.
    """

    capturable = True
    needs = Needs(private=True)

    def __init__(self, beta: float = 1.0, temperature: float = 1.0) -> None:
        self.beta, self.temperature = beta, temperature

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        with torch.no_grad():
            teacher = step.forward(weights=step.global_weights, training=False)
        others = torch.arange(teacher.shape[-1] - 1, device=teacher.device)
        others = others + (others >= step.labels[..., None])
        local, target = ((one.gather(-1, others) / self.temperature).log_softmax(-1) for one in (step.logits, teacher))
        if step.labels.ndim == 1:
            divergence = kl_div(local, target, reduction="batchmean", log_target=True)
        else:
            counted = step.labels >= 0
            divergence = (
                kl_div(local, target, reduction="none", log_target=True).sum(-1) * counted
            ).sum() / counted.sum()
        return loss + self.beta * self.temperature**2 * divergence
