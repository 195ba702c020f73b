"""PyTorch's fused SGD and Adam on state that is allocated once.

The optimiser classes import the compiler on first use, which takes seconds, and allocate for every client.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedalign.config.training import ClientSettings


class LocalOptimizer:
    def __init__(self, weights: Sequence[Tensor], settings: ClientSettings) -> None:
        self._weights, self._settings = weights, settings
        is_adam = settings.optimizer == "adam"
        self._moments = [torch.zeros_like(weight) for weight in weights]
        self._squares = [torch.zeros_like(weight) for weight in weights if is_adam]
        self._counts = [torch.zeros((), device=weight.device) for weight in weights if is_adam]

    def clear(self) -> None:
        for tensor in (*self._moments, *self._squares, *self._counts):
            tensor.zero_()

    def step(self, lr: float) -> None:
        """Update the weights that have a gradient. Call it under `torch.no_grad()`."""
        gradients = {index: weight.grad for index, weight in enumerate(self._weights) if weight.grad is not None}

        def stepped(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensors[index] for index in gradients]

        settings = self._settings
        if settings.optimizer == "adam":
            adam(
                stepped(self._weights),
                list(gradients.values()),
                stepped(self._moments),
                stepped(self._squares),
                [],
                stepped(self._counts),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        else:
            sgd(
                stepped(self._weights),
                list(gradients.values()),
                list(stepped(self._moments)) if settings.momentum else [None] * len(gradients),
                fused=True,
                weight_decay=settings.weight_decay,
                momentum=settings.momentum,
                lr=lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
