"""The clients' optimisers."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedalign.config.training import ClientSettings
from fedalign.errors import InputError
from fedalign.training.foreach import by_dtype, copy_all
from fedalign.util.imports import accepted_arguments, construct, load_object

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
# Marks an entry of an optimiser's state that is a Python number.
_NUMBER = "#"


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
    Adam and AdamW have β₁ = 0.9, β₂ = 0.999 and ε = 1e-8. An optimiser given by path must step without a closure, and
    sees a gradient of zero for a frozen entry.
    """

    def __init__(self, weights: Sequence[Tensor], settings: ClientSettings) -> None:
        self._weights, self._settings = weights, settings
        self.is_built_in = settings.optimizer in _CLASSES
        is_adam = settings.optimizer in ("adam", "adamw")
        self._moments = [torch.zeros_like(weight) for weight in weights if self.is_built_in]
        self._squares = [torch.zeros_like(weight) for weight in weights if is_adam]
        # Where the state lasts, masks and resets give the entries of one tensor different ages.
        self._counts = [
            torch.zeros(weight.shape if settings.keep_optimizer else (), device=weight.device)
            for weight in weights
            if is_adam
        ]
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
            self._groups = _group_options(self._imported) if self._settings.keep_optimizer else ""

    def state(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The live state, under keys such as "momentum/fc1.weight". `names` are the weights', in their order."""
        if self._imported is not None:
            return _imported_state(self._imported, dict(zip(names, self._weights, strict=True)), self._groups)
        kinds = {"momentum": self._moments, "squares": self._squares, "steps": self._counts}
        return {f"{kind}/{name}": one for kind in kinds for name, one in zip(names, kinds[kind], strict=False)}

    def load(self, names: Sequence[str], state: Mapping[str, Tensor]) -> None:
        """After `clear`, carry on from a copy of what `state(names)` once gave. An empty `state` changes nothing."""
        if self._imported is not None:
            _load_imported(self._imported, dict(zip(names, self._weights, strict=True)), state)
        elif state:
            live = self.state(names)
            copy_all(list(live.values()), [state[key] for key in live])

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
                if settings.keep_optimizer:
                    for tensors in zip(weights, gradients, moments, squares, counts, strict=True):
                        _adam_by_entry(settings, lr, *tensors)
                else:
                    adam(weights, gradients, moments, squares, [], counts, **options | _ADAM)


def _adam_by_entry(settings: ClientSettings, lr: float | Tensor, *tensors: Tensor) -> None:
    """A step of Adam or AdamW that corrects each entry's bias by that entry's own count of steps."""
    weight, gradient, moment, square, count = tensors
    if settings.optimizer == "adamw":
        weight.mul_(1 - lr * settings.weight_decay)
    elif settings.weight_decay:
        gradient = gradient.add(weight, alpha=settings.weight_decay)
    moment.lerp_(gradient, 1 - _ADAM["beta1"])
    square.mul_(_ADAM["beta2"]).addcmul_(gradient, gradient, value=1 - _ADAM["beta2"])
    first, second = ((count * math.log(_ADAM[beta])).expm1_().neg_() for beta in ("beta1", "beta2"))
    weight.addcdiv_((moment / first).mul_(lr), (square / second).sqrt_().add_(_ADAM["eps"]), value=-1)


def _group_options(optimizer: torch.optim.Optimizer) -> str:
    return repr([{key: group[key] for key in group if key not in ("params", "lr")} for group in optimizer.param_groups])


def _imported_state(optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor], groups: str) -> dict[str, Tensor]:
    """The state of an optimiser given by path. Its `groups`, as they were before it stepped, must not have changed."""
    refusal = f"client.keep_optimizer keeps tensors and numbers for each weight, but {type(optimizer).__name__} keeps"
    if _group_options(optimizer) != groups or not all(isinstance(owner, Tensor) for owner in optimizer.state):
        raise InputError(f"{refusal} state that belongs to no weight")
    state = {}
    for name, weight in weights.items():
        for kind, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor):
                state[f"{kind}/{name}"] = value
            elif isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                state[f"{_NUMBER}{kind}/{name}"] = torch.tensor(value, dtype=dtype)
            elif value is not None:
                raise InputError(f"{refusal} {kind!r} as a {type(value).__name__}")
    return state


def _load_imported(
    optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]
) -> None:
    for key, tensor in state.items():
        kind, _, name = key.partition("/")
        weight = weights[name]
        if kind.startswith(_NUMBER):
            optimizer.state[weight][kind.removeprefix(_NUMBER)] = tensor.item()
        elif tensor.shape == weight.shape:
            # PyTorch's fused optimisers take their state to be laid out as the weight is.
            optimizer.state[weight][kind] = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)
        else:
            optimizer.state[weight][kind] = tensor.clone()
