"""The local methods that a config names. Each has a slot, which names its records and its part of a checkpoint."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from fedalign.config import Config
from fedalign.config.base import nearest
from fedalign.errors import InputError
from fedalign.imports import accepted_arguments, construct, load_object
from fedalign.methods import (
    L2,
    Centre,
    FedACG,
    FedDyn,
    FedProx,
    L2Init,
    LocalMethod,
    LogitAdjust,
    NotTrueDistillation,
    Scaffold,
    SharpnessAware,
    Wasserstein,
)

CORRECTION, REGULARIZER = "correction", "regularizer"
_NAMED = {
    "logit-adjust": LogitAdjust,
    "centre": Centre,
    "ntd": NotTrueDistillation,
    "sam": SharpnessAware,
    "fedacg": FedACG,
}
_REGULARIZERS = {"l2": L2, "l2-init": L2Init, "wasserstein": Wasserstein}


def configured_methods(config: Config) -> dict[str, LocalMethod]:
    """By slot: the methods of `local.name` in their order, and the regulariser."""
    methods, arguments, taken = {}, config.local.args, set()
    for index, path in enumerate(config.local_methods):
        if path in _NAMED:
            options = getattr(config.local, path.replace("-", "_")).model_dump()
            if path == "centre" and options["weights"] is None:
                options["weights"] = not config.model.init
            methods[f"local.{index}"] = _NAMED[path](**options)
            continue
        kind = load_object(path, "local.name")
        if not (isinstance(kind, type) and issubclass(kind, LocalMethod)):
            raise InputError(f"local.name: {path} is not a subclass of fedalign.methods.LocalMethod")
        _check_spelling(kind)
        options = accepted_arguments(kind, arguments, through_kwargs=arguments)
        methods[f"local.{index}"] = construct(kind, options, "local.name")
        taken |= set(options)
    paths = [path for path in config.local.chosen if path not in _NAMED]
    if paths and (unknown := arguments.keys() - taken):
        raise InputError(f"local.args.{min(unknown)} is not an argument of {' or '.join(paths)}")
    if (client := config.client).regularizer != "none":
        methods[REGULARIZER] = _REGULARIZERS[client.regularizer](
            client.regularizer_strength, client.regularizer_layers, client.regularizer_gains
        )
    return methods


def correction_entries(config: Config) -> dict[str, Any]:
    """How a message asks for the config's correction. It travels, so that a strategy may choose or vary it."""
    name, strategy = config.strategy.chosen_correction, config.strategy
    options = {"prox": {"proximal-mu": strategy.prox_mu}, "feddyn": {"feddyn-alpha": strategy.feddyn_alpha}}
    return {} if name == "none" else {CORRECTION: name, **options.get(name, {})}


def correction_of(entries: Mapping[str, Any]) -> LocalMethod | None:
    """The correction that a message's `entries` ask for. Flower's own FedProx sends only "proximal-mu"."""
    match entries.get(CORRECTION, "prox" if "proximal-mu" in entries else "none"):
        case "none":
            return None
        case "prox":
            return FedProx(entries["proximal-mu"])
        case "scaffold":
            return Scaffold()
        case "feddyn":
            return FedDyn(entries["feddyn-alpha"])
    raise InputError(f"the strategy asks for the unknown correction {entries[CORRECTION]!r}")


def _check_spelling(kind: type[LocalMethod]) -> None:
    """A misspelt hook would never be called. It shows by its first argument, and by nothing in the class using it."""
    hooks = [name for name in vars(LocalMethod) if not name.startswith("_")]
    functions = dict(inspect.getmembers(kind, inspect.isfunction))
    unused = [name for name in hooks if getattr(kind, name) is getattr(LocalMethod, name)]
    for name, function in functions.items():
        looks_like_one = list(inspect.signature(function).parameters)[1:2] in (["step"], ["client"], ["server"])
        is_called = name in hooks or any(name in other.__code__.co_names for other in functions.values())
        if looks_like_one and not is_called and not name.startswith("_") and (guess := nearest(name, unused)):
            warnings.warn(f"{kind.__name__} has `{name}`, which is no hook; did you mean `{guess}`?", stacklevel=1)
