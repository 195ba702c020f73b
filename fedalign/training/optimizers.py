"""The clients' optimisers."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedalign.config.training import ClientSettings
from fedalign.errors import InputError
from fedalign.imports import accepted_arguments, construct, load_object

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def build_optimizer(weights: Iterable[Tensor], settings: ClientSettings) -> torch.optim.Optimizer:
    """The PyTorch optimiser that `settings` name, over `weights`, at `settings.lr`."""
    factory = _CLASSES.get(settings.optimizer) or load_object(settings.optimizer, "client.optimizer")
    shared = {"momentum": settings.momentum, "weight_decay": settings.weight_decay}
    options = accepted_arguments(factory, shared)
    if settings.optimizer not in _CLASSES:
        if "lr" in settings.optimizer_args:
            raise InputError("client.optimizer_args.lr: set client.lr, which schedules and strategies act on")
        for key in shared.keys() - options.keys():
            if shared[key] not in (0, getattr(ClientSettings(), key)):
                warnings.warn(f"{settings.optimizer} takes no {key}, so client.{key} does nothing", stacklevel=1)
        options |= settings.optimizer_args
    optimizer = construct(partial(factory, list(weights)), {"lr": settings.lr, **options}, "client.optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"client.optimizer: {settings.optimizer} does not make a torch.optim.Optimizer")
    return optimizer


class LocalOptimizer:
    """The optimiser that `settings` name, over `weights`, ready to start afresh for each client.

    SGD, Adam and AdamW are PyTorch's fused kernels on state that is allocated once, so they can be captured.
    PyTorch's classes would import the compiler on first use, which takes seconds, and allocate for every client.
    """

    def __init__(self, weights: Sequence[Tensor], settings: ClientSettings) -> None:
        self._weights, self._settings = weights, settings
        self.is_built_in = settings.optimizer in _CLASSES
        is_adam = settings.optimizer in ("adam", "adamw")
        self._moments = [torch.zeros_like(weight) for weight in weights if self.is_built_in]
        self._squares = [torch.zeros_like(weight) for weight in weights if is_adam]
        self._counts = [torch.zeros((), device=weight.device) for weight in weights if is_adam]
        self._imported: torch.optim.Optimizer | None = None

    def clear(self) -> None:
        """Forget the momentum and any other state."""
        if self.is_built_in:
            torch._foreach_zero_([*self._moments, *self._squares, *self._counts])
        else:
            self._imported = build_optimizer(self._weights, self._settings)

    def step(self, lr: float | Tensor) -> None:
        """Update the weights that have a gradient, at the learning rate `lr`. Call it under `torch.no_grad()`."""
        if self._imported is not None:
            for group in self._imported.param_groups:
                group["lr"] = float(lr)
            self._imported.step()
            return
        gradients = {index: weight.grad for index, weight in enumerate(self._weights) if weight.grad is not None}

        def stepped(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensors[index] for index in gradients]

        settings = self._settings
        if settings.optimizer == "sgd":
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
        else:
            adam(
                stepped(self._weights),
                list(gradients.values()),
                stepped(self._moments),
                stepped(self._squares),
                [],
                stepped(self._counts),
                fused=True,
                decoupled_weight_decay=settings.optimizer == "adamw",
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
