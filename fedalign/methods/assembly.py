"""Build, check and set up the local methods that a config names."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.base import nearest
from fedalign.config.local import METHOD_CLASSES, REGULARIZERS
from fedalign.config.model import BUILT_IN_MODELS
from fedalign.config.tasks import needs_classes
from fedalign.config.training import MASKED, ClientSettings
from fedalign.errors import InputError
from fedalign.methods import Centre, FedBABU, FedNova, FedProx, LocalMethod, LogitAdjust, NotTrueDistillation
from fedalign.methods.kept_optimizer import OWN_OPTIMIZER, KeptOptimizer
from fedalign.seeding import seeded_globals
from fedalign.training.needs import aggregator_factory, method_class
from fedalign.training.optimizers import build_optimizer
from fedalign.util.imports import accepted_arguments, construct

# How alike a function's name must be to a hook's, from 0 to 1, to count as a misspelling whatever its arguments.
_MISSPELLING = 0.85
_KEPT_OPTIMIZER = "optimizer"
_WITHOUT_CLASSES = ("regression", "multi-label", "segmentation")


def configured_methods(
    config: Config,
    example: tuple[nn.Module, Tensor] | None = None,
    *,
    make_model: Callable[[], nn.Module] | None = None,
) -> dict[str, LocalMethod]:
    """The methods of `config` in their order, by name. Under `client.keep_optimizer`, a last method does that.

    Args:
        example: A model and a few inputs, to set the methods up on.
        make_model: Builds that model from the global generator, to show which of its weights are drawn at random.
    """
    made, arguments, taken = {}, config.local.args, set()
    for name, options in config.methods.items():
        kind = _checked_class(name)
        if config.data.task in _WITHOUT_CLASSES and issubclass(kind, LogitAdjust | NotTrueDistillation):
            raise needs_classes(f"local.name: {kind.__name__}", config.data)
        if name not in METHOD_CLASSES:
            options = accepted_arguments(kind, arguments, through_kwargs=arguments)
            taken |= set(options)
        made[name] = method = construct(kind, options, "local.name")
        if example and isinstance(method, Centre) and method.weights is None:
            method.loaded = loaded_weights(config, example[0], make_model)
    if (paths := [name for name in made if name not in METHOD_CLASSES]) and (unknown := arguments.keys() - taken):
        raise InputError(f"local.args.{min(unknown)} is not an argument of {' or '.join(paths)}")
    _check_personal(config, made)
    if config.client.keep_optimizer and config.client.has_state:
        _check_kept_optimizer(config, made)
        made[_KEPT_OPTIMIZER] = KeptOptimizer()
    if example:
        for name, method in made.items():
            if isinstance(method, FedNova):
                _describe_steps_to(method, config.client, example[0], made.values())
            _set_up(config, name, method, example)
    return made


def _check_personal(config: Config, methods: dict[str, LocalMethod]) -> None:
    personal = [name for name, method in methods.items() if method.keeps_local or method.overrides("personalise")]
    if personal and not config.local.is_personal:
        raise InputError(f"{personal[0]} gives each client a model of its own; set local.personal = true")
    if config.local.is_personal and not personal:
        raise InputError("local.personal is set, but no method in local.name has `personalise` or `keeps_local`")
    if personal[1:]:
        raise InputError(f"local.name: {' and '.join(personal)} each decide a client's own model; choose one")
    if personal and config.strategy.name == "centralised":
        raise InputError(f'{personal[0]} gives each client a model, and strategy.name = "centralised" has no clients')
    if config.client.independent_init and any(isinstance(method, FedBABU) for method in methods.values()):
        raise InputError("fedbabu needs one first classifier for all clients, and client.independent_init draws many")


def _check_kept_optimizer(config: Config, methods: dict[str, LocalMethod]) -> None:
    strategy = config.strategy
    if ":" in config.client.optimizer and (config.reset.chosen or strategy.name in MASKED):
        raise InputError(OWN_OPTIMIZER.format("a reset" if config.reset.chosen else f"the mask of {strategy.name}"))
    if any(isinstance(method, FedNova) for method in methods.values()):
        raise InputError("fednova counts a client's steps from a fresh optimiser, which client.keep_optimizer is not")
    moving = [name for name, method in methods.items() if getattr(method, "mixes_ranks", False)]
    # Under gossip a node reorders its neighbours' neurons, and keeps its own order.
    if config.protocol.name != "gossip" and getattr(aggregator_factory(config), "reorders_units", False):
        moving.append(strategy.aggregator)
    if moving:
        raise InputError(f"{moving[0]} rearranges the weights, which client.keep_optimizer's state would not follow")


def loaded_weights(config: Config, model: nn.Module, make_model: Callable[[], nn.Module] | None) -> set[str]:
    """The parameters of `model` that are not known to be drawn at random. Loaded values are alike under any seed."""
    if config.model.name in BUILT_IN_MODELS and not config.model.init:
        return set()
    if config.model.init or make_model is None:
        return {name for name, _ in model.named_parameters()}
    with seeded_globals(config.seed, "loaded weights"):
        first, second = (dict(make_model().named_parameters()) for _ in range(2))
    # A layer may be loaded in part, and a few drawn values are equal by chance.
    return {name for name, one in first.items() if ((one == second[name]) & (one != 0)).sum() > one.numel() / 100}


def _describe_steps_to(
    fednova: FedNova, settings: ClientSettings, model: nn.Module, methods: Iterable[LocalMethod]
) -> None:
    """Tell FedNova the optimiser's momentum and the strength of any proximal term."""
    options: dict[str, Any] = {"momentum": settings.momentum} if settings.optimizer == "sgd" else {}
    if ":" in settings.optimizer:
        # An optimiser given by path may not take `client.momentum`.
        options = build_optimizer((one for one in model.parameters() if one.requires_grad), settings).param_groups[0]
    if fednova.momentum is None:
        fednova.momentum = float(options.get("momentum", 0))
    fednova.nesterov = bool(options.get("nesterov"))
    fednova.mu = sum(method.mu for method in methods if isinstance(method, FedProx))


def storage_keys(config: Config) -> dict[str, str]:
    """For each method, the key of its records in a message and of its part of a checkpoint."""
    return {name: f"local.{index}" for index, name in enumerate(config.methods)} | {_KEPT_OPTIMIZER: "optimizer"}


def with_proximal_term(listed: dict[str, LocalMethod], mu: float) -> dict[str, LocalMethod]:
    """`listed` with FedProx at the strength `mu`. Unless it is listed already, only regularisers follow it."""
    last = {} if "fedprox" in listed else {name: one for name, one in listed.items() if name in REGULARIZERS}
    return {name: one for name, one in listed.items() if name not in last} | {"fedprox": FedProx(mu)} | last


def _checked_class(name: str) -> type[LocalMethod]:
    kind = method_class(name)
    if not (isinstance(kind, type) and issubclass(kind, LocalMethod)):
        raise InputError(f"local.name: {name} is not a subclass of fedalign.methods.LocalMethod")
    _check_hooks(kind)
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
        key = f"local.{name.replace('-', '_') if name in METHOD_CLASSES else 'args'}.{option}"
        raise InputError(f"{key}:{problem}") from None


def _check_hooks(kind: type[LocalMethod]) -> None:
    """Refuse a hook that takes the wrong arguments, and a function that looks like a hook but would never be called."""
    functions = dict(inspect.getmembers(kind, inspect.isfunction))
    hooks = {name: one for name, one in vars(LocalMethod).items() if inspect.isfunction(one) and name[0] != "_"}
    used = {name for function in functions.values() for name in _names_in(inspect.unwrap(function).__code__)}
    for name, function in functions.items():
        signature, who = inspect.signature(function), f"local.name: {kind.__name__}"
        if name in hooks:
            wanted = list(inspect.signature(hooks[name]).parameters)
            try:
                signature.bind(*wanted[1:] if isinstance(inspect.getattr_static(kind, name), staticmethod) else wanted)
            except TypeError:
                raise InputError(f"{who}.{name} is a hook, and must take ({', '.join(wanted)})") from None
        elif name not in used and not name.startswith("_"):
            guess = nearest(name, [hook for hook in hooks if functions.get(hook) is hooks[hook]])
            takes_context = list(signature.parameters)[1:2] in (["step"], ["client"], ["server"])
            if takes_context or difflib.get_close_matches(name, [guess or ""], cutoff=_MISSPELLING):
                hint = f"did you mean `{guess}`?" if guess else "docs/local-methods.md lists the hooks."
                raise InputError(
                    f"{who} has `{name}`, which is no hook; {hint} If it is a helper, begin its name with an underscore"
                )


def _names_in(code: CodeType) -> set[str]:
    """The attributes and globals that `code` uses, in its lambdas and comprehensions too."""
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
