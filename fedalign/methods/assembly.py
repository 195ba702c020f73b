"""The one ordered list of local methods that a config names."""

import inspect
import warnings

from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.base import nearest
from fedalign.config.local import _METHODS, REGULARIZERS
from fedalign.config.training import ClientSettings
from fedalign.errors import InputError
from fedalign.methods import FedNova, FedProx, LocalMethod, LogitAdjust, NotTrueDistillation
from fedalign.seeding import seeded_globals
from fedalign.training.needs import method_class
from fedalign.training.optimizers import build_optimizer
from fedalign.util.imports import accepted_arguments, construct


def configured_methods(config: Config, example: tuple[nn.Module, Tensor] | None = None) -> dict[str, LocalMethod]:
    """The methods of `config` in their order, by name, and set up on any `example`: a model and a few inputs."""
    made, arguments, taken = {}, config.local.args, set()
    for name, options in config.methods.items():
        kind = _checked_class(name)
        if config.data.is_regression and issubclass(kind, LogitAdjust | NotTrueDistillation):
            raise InputError(
                f'local.name: {kind.__name__} needs classes, so it cannot apply to data.task = "regression"'
            )
        if name not in _METHODS:
            options = accepted_arguments(kind, arguments, through_kwargs=arguments)
            taken |= set(options)
        elif name == "centre" and options["weights"] is None:
            options["weights"] = not config.model.init
        made[name] = method = construct(kind, options, "local.name")
        if example and isinstance(method, FedNova) and method.momentum is None:
            method.momentum = _momentum(config.client, example[0])
    if (paths := [name for name in made if name not in _METHODS]) and (unknown := arguments.keys() - taken):
        raise InputError(f"local.args.{min(unknown)} is not an argument of {' or '.join(paths)}")
    if example:
        for name, method in made.items():
            _set_up(config, name, method, example)
    return made


def _momentum(settings: ClientSettings, model: nn.Module) -> float:
    """That of the clients' optimiser, or 0 if it has none. One given by path may not take `client.momentum`."""
    if ":" not in settings.optimizer:
        return settings.momentum if settings.optimizer == "sgd" else 0.0
    optimizer = build_optimizer((weight for weight in model.parameters() if weight.requires_grad), settings)
    return float(optimizer.param_groups[0].get("momentum", 0))


def storage_keys(config: Config) -> dict[str, str]:
    """For each method, the key of its records in a message and of its part of a checkpoint."""
    return {name: f"local.{index}" for index, name in enumerate(config.methods)}


def with_proximal_term(listed: dict[str, LocalMethod], mu: float) -> dict[str, LocalMethod]:
    """`listed` with FedProx at the strength `mu`: in its own place, or else last but for the regularisers."""
    last = {} if "fedprox" in listed else {name: one for name, one in listed.items() if name in REGULARIZERS}
    return {name: one for name, one in listed.items() if name not in last} | {"fedprox": FedProx(mu)} | last


def _checked_class(name: str) -> type[LocalMethod]:
    kind = method_class(name)
    if not (isinstance(kind, type) and issubclass(kind, LocalMethod)):
        raise InputError(f"local.name: {name} is not a subclass of fedalign.methods.LocalMethod")
    _check_spelling(kind)
    return kind


def _set_up(config: Config, name: str, method: LocalMethod, example: tuple[nn.Module, Tensor]) -> None:
    """Call `setup`. An error that begins with one of the method's options is given that option's whole key."""
    try:
        with seeded_globals(config.seed, "setup"):
            method.setup(*example)
    except InputError as error:
        option, _, problem = str(error).partition(":")
        if option not in inspect.signature(type(method)).parameters:
            raise
        key = f"local.{name.replace('-', '_') if name in _METHODS else 'args'}.{option}"
        raise InputError(f"{key}:{problem}") from None


def _check_spelling(kind: type[LocalMethod]) -> None:
    """A misspelt hook would never be called. It shows by its first argument, and by nothing in the class using it."""
    hooks = [name for name, member in vars(LocalMethod).items() if inspect.isfunction(member)]
    functions = dict(inspect.getmembers(kind, inspect.isfunction))
    unused = [name for name in hooks if getattr(kind, name) is getattr(LocalMethod, name)]
    for name, function in functions.items():
        looks_like_one = list(inspect.signature(function).parameters)[1:2] in (["step"], ["client"], ["server"])
        is_called = name in hooks or any(name in other.__code__.co_names for other in functions.values())
        if looks_like_one and not is_called and not name.startswith("_") and (guess := nearest(name, unused)):
            warnings.warn(f"{kind.__name__} has `{name}`, which is no hook; did you mean `{guess}`?", stacklevel=1)


_storage_keys, _with_proximal_term = storage_keys, with_proximal_term
