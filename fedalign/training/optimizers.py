"""The clients' optimisers."""

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedalign.config.training import ClientSettings
from fedalign.errors import InputError
from fedalign.training.foreach import by_dtype
from fedalign.util.imports import accepted_arguments, construct, load_object

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}


def build_optimizer(weights: Iterable[Tensor], settings: ClientSettings) -> torch.optim.Optimizer:
    """The PyTorch optimiser that `settings` name, over `weights`, at `settings.lr`."""
    factory = _factory(settings)
    options = _options(factory, settings) | (settings.optimizer_args if ":" in settings.optimizer else {})
    optimizer = construct(partial(factory, list(weights)), options, "client.optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"client.optimizer: {settings.optimizer} does not make a torch.optim.Optimizer")
    return optimizer


def check_optimizer(settings: ClientSettings) -> None:
    """Refuse settings that do not suit an optimiser given by path. A saved config no longer shows which were unset."""
    if ":" in settings.optimizer:
        _options(_factory(settings), settings)


def _factory(settings: ClientSettings) -> Any:
    factory = _CLASSES.get(settings.optimizer) or load_object(settings.optimizer, "client.optimizer")
    if not callable(factory):
        raise InputError(f"client.optimizer: {settings.optimizer} is neither a class nor a function")
    return factory


def _options(factory: Any, settings: ClientSettings) -> dict[str, float]:
    """`lr`, and whichever of `momentum` and `weight_decay` the `factory` names."""
    shared = {"momentum": settings.momentum, "weight_decay": settings.weight_decay}
    # A subclass's **kwargs go on to its base.
    bases = [base for base in getattr(factory, "__mro__", [])[1:] if issubclass(base, torch.optim.Optimizer)]
    inherited = [key for base in bases for key in accepted_arguments(base, shared)]
    options = {"lr": settings.lr, **accepted_arguments(factory, shared, through_kwargs=inherited)}
    if ":" not in settings.optimizer:
        return options
    if "lr" in settings.optimizer_args:
        raise InputError("client.optimizer_args.lr: set client.lr, which schedules and strategies act on")
    might_take = {} if bases else accepted_arguments(factory, shared, through_kwargs=shared)
    for key in sorted(shared.keys() - options.keys() - settings.optimizer_args.keys()):
        # A config that is shared with SGD may hold SGD's usual values, unless **kwargs leave their use in doubt.
        if shared[key] and (key in might_take or shared[key] != getattr(ClientSettings(), key)):
            raise InputError(
                f"client.{key} = {shared[key]} would do nothing, since {settings.optimizer} names no {key}; "
                f"leave it out, or pass it as client.optimizer_args.{key}"
            )
    _check_own_values(factory, bases, options, settings)
    return options


def _check_own_values(factory: Any, bases: list[type], options: dict[str, float], settings: ClientSettings) -> None:
    """Refuse to replace a value that is bound to the `factory`, or to replace its own default by a guess."""
    bound = factory.keywords if isinstance(factory, partial) else {}
    defaults: dict[str, Any] = {}
    for kind in (*reversed(bases), factory):
        defaults |= {key: one.default for key, one in inspect.signature(kind).parameters.items()}
    is_pytorchs = settings.optimizer.startswith(("torch.optim:", "torch.optim."))
    for key, value in options.items():
        own, is_guess = defaults.get(key), key in settings.from_optimizer and not is_pytorchs
        if key in settings.optimizer_args or not isinstance(own, int | float) or own == value:
            continue
        if is_guess:
            raise InputError(f"client.optimizer has its own {key}={own}, which a config must state: set client.{key}")
        if key in bound:
            raise InputError(
                f"client.{key} = {value} would replace the optimiser's {key}={own}; give only client.{key}"
            )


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
        self._by_type = by_dtype(weights)
        self._imported: torch.optim.Optimizer | None = None

    def clear(self) -> None:
        """Forget the momentum and any other state."""
        if self.is_built_in:
            torch._foreach_zero_([*self._moments, *self._squares, *self._counts])
        else:
            self._imported = build_optimizer(self._weights, self._settings)
            # A factory may give some of its groups a multiple of the rate.
            self._scales = [group["lr"] / self._settings.lr for group in self._imported.param_groups]

    def step(self, lr: float | Tensor) -> None:
        """Update the weights that have a gradient, at the learning rate `lr`. Call it under `torch.no_grad()`."""
        if self._imported is not None:
            for group, scale in zip(self._imported.param_groups, self._scales, strict=True):
                group["lr"] = scale * float(lr)
            self._imported.step()
            return
        settings = self._settings
        options: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay, "maximize": False}
        for indices in self._by_type:
            stepped = [index for index in indices if self._weights[index].grad is not None]
            if not stepped:
                continue
            weights, moments = ([tensors[index] for index in stepped] for tensors in (self._weights, self._moments))
            gradients: list[Any] = [weight.grad for weight in weights]
            if settings.optimizer == "sgd":
                sgd: dict[str, Any] = {
                    "momentum": settings.momentum,
                    "dampening": 0.0,
                    "nesterov": False,
                    "is_first_step": False,
                }
                torch._fused_sgd_(weights, gradients, moments if settings.momentum else [], **options | sgd)
            else:
                squares, counts = ([tensors[index] for index in stepped] for tensors in (self._squares, self._counts))
                torch._foreach_add_(counts, 1)
                adam = torch._fused_adamw_ if settings.optimizer == "adamw" else torch._fused_adam_
                adam(weights, gradients, moments, squares, [], counts, **options | _ADAM)
