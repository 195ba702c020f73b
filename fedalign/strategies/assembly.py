"""Build the strategy that a config names, whole, from its parts."""

import inspect
import pkgutil
import warnings
from collections.abc import Container
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedalign.clients.attackers import attackers
from fedalign.clients.uploads import RESIDUAL_KEY, Packing
from fedalign.config import Config
from fedalign.config.local import CORRECTIONS
from fedalign.config.protocol import PROTOCOLS
from fedalign.config.training import STRATEGIES
from fedalign.errors import InputError
from fedalign.methods import LocalMethod
from fedalign.methods.assembly import configured_methods, storage_keys
from fedalign.methods.lora.factors import find_adapters
from fedalign.models.head import kept_names
from fedalign.runs.experiment import Experiment, tied_names, trainable
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator, Matched
from fedalign.strategies.aggregators.flower import NEEDS_A_MOD
from fedalign.strategies.anchored import Anchored, anchor_options
from fedalign.strategies.attributes import OwnAttributes, users_objects
from fedalign.strategies.clock import Clock
from fedalign.strategies.faults import Attack, Stragglers
from fedalign.strategies.fedavg import FedAvg, FlowerOptions
from fedalign.strategies.lora import AveragingError, check_lora_methods, lora_methods, with_frozen_factors
from fedalign.strategies.masked import FedPFN, FedPNU
from fedalign.strategies.parts import Protocol, Sampler, UpdateStep
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.power_of_choice import configured_sampler
from fedalign.strategies.privacy.mechanism import PoissonSampler, private_steps
from fedalign.strategies.protocols import Gossip
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import ClientSetup, Round
from fedalign.training.needs import aggregator_factory
from fedalign.util.imports import accepted_arguments, construct, load_object


def build_strategy(experiment: Experiment, model: nn.Module, backbone: Container[str] = ()) -> FedAvg:
    """Build the strategy of `experiment` for `model`. `backbone` names the frozen weights, which do not travel."""
    config, example = experiment.config, (model, experiment.example_inputs())
    parameters, sizes = list(trainable(model)), experiment.federation.client_sizes(0).tolist()
    total, is_pooled = sum(sizes), config.strategy.name == "centralised"
    shares = [size / total for size in sizes]
    setup = ClientSetup(
        training=config.client,
        tied={alias: name for alias, name in tied_names(model).items() if name not in backbone},
        packing=None if is_pooled else Packing(config, model),
        independent_init=config.client.independent_init and not config.strategy.shares_frozen_values,
        is_pooled=is_pooled,
    )
    methods = _local_methods(experiment, example, shares, setup)
    local = [*config.strategy.kept_local, *(pattern for half in methods for pattern in half.method.keeps_local)]
    kept = [] if is_pooled else [name for name in kept_names(local, *example) if name not in backbone]
    sampler = configured_sampler(config) or (PoissonSampler(config) if config.privacy.is_on else Sampler())
    protocol, aggregator = _protocol(config, len(sizes)), _aggregator(config, example)
    if isinstance(protocol, Gossip) and type(aggregator) is Matched:
        # With no server, each node matches its own neighbours.
        protocol.neurons, aggregator = aggregator.neurons, Aggregator()
    parts = {
        "sampler": sampler,
        "update_steps": _update_steps(config, len(sizes), parameters, sampler, protocol),
        "protocol": protocol,
        "local_methods": methods,
        "kept": KeptLocal(kept, shares),
        "client_setup": setup,
    }
    strategy = _strategy(experiment, example, parts | {"parameter_names": parameters, "aggregator": aggregator})
    _check_parts_arrived(strategy, parts, config)
    if own := users_objects(strategy):
        strategy.update_steps = [*strategy.update_steps, OwnAttributes(own)]
    _check_combination(strategy, config)
    strategy.check_parameters(parameters)
    # A user's `mask` may count its calls, so a conflict with that mask is left for the round to refuse.
    freezes = any(half.method.overrides("frozen_weights") for half in methods)
    if (freezes or any(lora_methods(methods))) and not strategy.needs.edits_model:
        with_frozen_factors(strategy.mask(1), strategy.local_methods, Round(1, model.state_dict(), parameters, [], []))
    return strategy


def _protocol(config: Config, clients: int) -> Protocol:
    """Make a built-in protocol or a user's. It gets the keys of [protocol] that it names, and any `seed`."""
    settings, name = config.protocol, config.protocol.name
    if name != "sync" and config.strategy.name == "centralised":
        raise InputError(f'protocol.name = "{name}" needs clients, and strategy.name = "centralised" has none')
    path = PROTOCOLS.get(name)
    kind = pkgutil.resolve_name(f"fedalign.strategies.{path}") if path else load_object(name, "protocol.name")
    if not (isinstance(kind, type) and issubclass(kind, Protocol)):
        raise InputError(f"protocol.name: {name} is not a subclass of fedalign.strategies.Protocol")
    options = accepted_arguments(kind, settings.model_dump(exclude={"name", "args"}) | {"seed": config.seed})
    taken = {"name", "args", *options}
    if "graph" in options:
        # Imported late, since few runs need networkx.
        from fedalign.strategies.protocols.graphs import configured_graph

        options["graph"], taken = configured_graph(settings, clients, config.seed), taken | {"graph_args", "graph_file"}
    if not path and (idle := settings.model_dump(exclude_defaults=True, exclude=taken)):
        raise InputError(f"protocol.{min(idle)} does nothing, since {name} has no argument for it")
    return construct(kind, options | ({} if path else settings.args), "protocol.name")


def _update_steps(
    config: Config, clients: int, parameters: list[str], sampler: Sampler, protocol: Protocol
) -> list[UpdateStep]:
    steps: list[UpdateStep] = []
    is_pooled = config.strategy.name == "centralised"
    if config.clock.is_set or protocol.needs_clock:
        # Centralised training has one device of slowness 1, and nothing travels.
        alone = {"spread": 0.0, "megabits_up": None, "megabits_down": None, "file": None}
        steps.append(Clock(config.clock.model_copy(update=alone if is_pooled else {}), clients, config.seed))
    if config.stragglers.share and not is_pooled:
        # An asynchronous round starts too few clients to take a share of.
        by_coin = sampler.is_independent or protocol.needs_clock
        steps.append(Stragglers(config.stragglers.share, config.seed, by_coin=by_coin))
    if chosen := attackers(config, clients):
        steps.append(Attack(config.attack, chosen))
    if find_adapters(parameters) and type(protocol) is Protocol:
        steps.append(AveragingError())
    if config.privacy.is_on:
        steps += private_steps(config, clients)
    return steps


def _local_methods(
    experiment: Experiment, example: tuple[nn.Module, Tensor], shares: list[float], setup: ClientSetup
) -> list[ServerHalf]:
    config, keys = experiment.config, storage_keys(experiment.config)
    # FedProx's μ travels, so that a strategy may vary it.
    entries = {"fedprox": {"proximal-mu": config.methods["fedprox"]["mu"]}} if "fedprox" in keys else {}
    methods = configured_methods(config, example, make_model=experiment.make_model)
    halves = [ServerHalf(method, keys[name], shares, entries.get(name)) for name, method in methods.items()]
    if setup.packing and setup.packing.codec and setup.packing.codec.error_feedback:
        # A method with no hooks, which only keeps each client's residual.
        halves.append(ServerHalf(LocalMethod(), RESIDUAL_KEY))
    return halves


def _strategy(experiment: Experiment, example: tuple[nn.Module, Tensor], options: dict[str, Any]) -> FedAvg:
    config = experiment.config
    settings, options = config.strategy, options | {"seed": config.seed}
    if settings.name != "centralised":
        options |= settings.model_dump(include={"fraction", "dropout", "min_replies"})
    kind: Any = {"fedpfn": FedPFN, "fedpnu": FedPNU, "anchored": Anchored}.get(settings.name, FedAvg)
    if settings.name not in STRATEGIES:
        kind = load_object(settings.name, "strategy.name")
        if not (isinstance(kind, type) and issubclass(kind, Strategy)):
            raise InputError(f"strategy.name: {settings.name} is not a Flower strategy class")
        if issubclass(kind, FedAvg):
            options |= settings.args
        elif settings.aggregator == "mean":
            wrapped = construct(kind, settings.args, "strategy.name")
            kind, options["aggregator"] = FedAvg, _wrapped(wrapped, settings.args, config)
        else:
            raise InputError(f"{settings.name} aggregates by itself, which conflicts with strategy.aggregator")
    if issubclass(kind, FedPFN):
        options = settings.model_dump(include={"mask_ratio", "mask_every", "mask_layers", "prune"}) | options
    if issubclass(kind, Anchored):
        options = anchor_options(experiment, *example) | options
    return construct(kind, options, "strategy.name")


def _aggregator(config: Config, example: tuple[nn.Module, Tensor]) -> Aggregator:
    """Make a built-in aggregator or a user's. If it requires `model` and `inputs`, it gets those and any `seed`."""
    settings, factory = config.strategy, aggregator_factory(config)
    options = settings.aggregator_args
    if (keys := settings.aggregator_keys) is not None:
        options = accepted_arguments(factory, {argument: getattr(settings, key) for argument, key in keys.items()})
    arguments = inspect.signature(factory).parameters if callable(factory) else {}
    if {"model", "inputs"} <= {name for name, one in arguments.items() if one.default is one.empty}:
        options = (
            accepted_arguments(factory, {"model": example[0], "inputs": example[1], "seed": config.seed}) | options
        )
    made = construct(factory, options, "strategy.aggregator")
    if isinstance(made, Strategy):
        return _wrapped(made, options, config)
    if not isinstance(made, Aggregator):
        raise InputError(f"strategy.aggregator: {settings.aggregator} is neither an Aggregator nor a Flower strategy")
    return made


def _wrapped(strategy: Strategy, arguments: dict[str, Any], config: Config) -> FlowerAggregator:
    # Left alone, Flower's own evaluation would only work out the test accuracy a second time.
    hooks = strategy.configure_evaluate, strategy.aggregate_evaluate
    evaluates = any("evaluate" in key for key in arguments) or not all(
        hook.__module__.startswith("flwr.") for hook in hooks
    )
    return FlowerAggregator(strategy, seed=config.seed, evaluates=evaluates)


def _check_parts_arrived(strategy: FedAvg, parts: dict[str, Any], config: Config) -> None:
    """A subclass that swallowed its options would run without the config's methods, attack or privacy."""
    # A subclass may add steps and methods, and replace a default sampler or protocol.
    held = {id(part) for part in (*strategy.round_parts, strategy.client_setup)}
    for name, given in parts.items():
        wanted = given if isinstance(given, list) else [] if type(given) in (Sampler, Protocol) else [given]
        if any(id(part) not in held for part in wanted):
            raise InputError(f"{config.strategy.name} loses `{name}`; pass its **options on to FedAvg's constructor")
    keys = [part.storage_key for part in strategy.round_parts]
    if shared := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"two parts of {config.strategy.name} have the storage_key {shared[0]!r}; give each its own")
    for name in ("weighted_by_key", "arrayrecord_key", "configrecord_key"):
        if getattr(strategy.flower, name) != getattr(FlowerOptions, name):
            raise InputError(f"fedalign's own clients need {name} = {getattr(FlowerOptions, name)!r}")


def _check_combination(strategy: FedAvg, config: Config) -> None:
    aggregator, packing = strategy.aggregator, strategy.client_setup.packing
    if strategy.kept.names and aggregator.reorders_units:
        raise InputError(
            "the matched aggregator reorders a client's units, which its kept-local layers would not follow"
        )
    if getattr(aggregator, "is_proximal", False) and (listed := [one for one in config.methods if one in CORRECTIONS]):
        raise InputError(f"Flower's FedProx has its own correction, which conflicts with {listed[0]!r}")
    if "fednova" in config.methods and type(aggregator).finish is not Aggregator.finish:
        raise InputError("fednova corrects the weighted mean, so it cannot follow another aggregator")
    finishing = [
        name
        for name, half in zip(config.methods, strategy.local_methods, strict=False)
        if half.method.overrides("finish")
    ]
    if "fednova" in finishing[1:]:
        raise InputError(
            f"fednova corrects the weighted mean, which {finishing[0]} uses; list fednova before it in local.name"
        )
    if packing and packing.codec and strategy.needs_whole_arrays:
        raise InputError(
            f"{config.strategy.name} overrides configure_train or aggregate_train, so it needs whole arrays, and "
            "upload.name would send others; use a local method's `configure`, or an Aggregator, in its place"
        )
    if getattr(aggregator, "clips_on_clients", False) and not config.client.mods:
        raise InputError(f"the strategy counts on its clients to clip their updates, and {NEEDS_A_MOD}")
    check_lora_methods(strategy.local_methods, aggregator, strategy.kept.names)
    if packing and packing.codec and set(strategy.parameter_names or ()) <= set(strategy.kept.names):
        warnings.warn("upload.name does nothing, since the clients keep every weight and send none", stacklevel=1)
