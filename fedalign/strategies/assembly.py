"""Put a config's strategy together from its parts."""

import inspect
import warnings
from collections.abc import Container
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedalign.clients.attackers import attackers
from fedalign.clients.uploads.packing import RESIDUAL_KEY, Packing
from fedalign.config import Config
from fedalign.config.local import CORRECTIONS
from fedalign.config.training import STRATEGIES
from fedalign.config.uploads import FORGERIES
from fedalign.errors import InputError
from fedalign.methods.assembly import _storage_keys, configured_methods
from fedalign.models.local_layers import kept_names
from fedalign.runs.experiment import tied_names
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.attacks import Attack
from fedalign.strategies.fedavg import FedAvg, cohort_size
from fedalign.strategies.lora import check_lora_methods
from fedalign.strategies.masked import FedPFN, FedPNU
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.privacy.mechanism import PrivateMean
from fedalign.strategies.sent import NEEDS_A_MOD
from fedalign.strategies.server_half import ServerHalf
from fedalign.training.needs import aggregator_factory
from fedalign.util.imports import accepted_arguments, construct, load_object


def build_strategy(
    config: Config,
    parameters: list[str],
    client_sizes: list[int],
    example: tuple[nn.Module, Tensor] | None = None,
    backbone: Container[str] = (),
) -> FedAvg:
    """The strategy that `config` names, for a model with these trainable `parameters` and these `client_sizes`.

    `example` is that model and a few of its inputs, for the parts that must see it. `backbone` names its frozen
    weights that do not travel.
    """
    strategy, total = _strategy(config, parameters, example), sum(client_sizes)
    shares, keys = [size / total for size in client_sizes], _storage_keys(config)
    # FedProx's μ travels, so that a strategy may vary it.
    entries = {"fedprox": {"proximal-mu": config.methods["fedprox"]["mu"]}} if "fedprox" in keys else {}
    strategy.local_methods = [
        ServerHalf(method, keys[name], shares, entries.get(name))
        for name, method in configured_methods(config, example).items()
    ]
    strategy._training = config.client
    strategy._independent_init = config.client.independent_init and not config.strategy.prune
    if example:
        strategy._tied = {alias: name for alias, name in tied_names(example[0]).items() if name not in backbone}
    if example and config.strategy.name != "centralised":
        kept = kept_names(config.strategy.kept_local, *example)
        strategy.kept = KeptLocal([name for name in kept if name not in backbone], shares)
        strategy._packing = Packing(config, example[0])
        if set(parameters) <= set(kept):
            _warn_of_nothing_sent(config)
        if strategy._packing.codec and strategy._packing.codec.error_feedback:
            # It has no hooks, and only keeps each client's residual.
            strategy.local_methods.append(ServerHalf(slot=RESIDUAL_KEY))
    strategy._stragglers = config.stragglers.share if config.strategy.name != "centralised" else 0.0
    cohort = cohort_size(len(client_sizes), strategy.fraction)
    if 0 < strategy._stragglers * cohort < 0.5 and not config.privacy.is_on:
        raise InputError(f"stragglers.share = {strategy._stragglers:g} of a round's {cohort} clients is no client")
    if chosen := attackers(config, len(client_sizes)):
        strategy._attack = Attack(config.attack, chosen, strategy._tied)
    if config.privacy.is_on:
        sampling = len(client_sizes), strategy.fraction, strategy.dropout
        strategy._privacy = PrivateMean(config.privacy, *sampling, config.rounds, strategy.seed)
    _check_combination(strategy, config)
    check_lora_methods(strategy, example[0] if example else None)
    strategy._check_parameters(parameters)
    return strategy


def _warn_of_nothing_sent(config: Config) -> None:
    idle = {"upload.name": config.upload.name != "none", "attack.name": config.attack.name in FORGERIES}
    for key in filter(idle.get, idle):
        warnings.warn(f"{key} does nothing, since the clients keep every weight and send none", stacklevel=1)


def _strategy(config: Config, parameters: list[str], example: tuple[nn.Module, Tensor] | None) -> FedAvg:
    settings = config.strategy
    options: dict[str, Any] = settings.model_dump(include={"fraction", "dropout", "min_replies"})
    options = {} if settings.name == "centralised" else options
    options |= {"seed": config.seed, "parameter_names": parameters, "aggregator": _aggregator(config, example)}
    kind: Any = {"fedpfn": FedPFN, "fedpnu": FedPNU}.get(settings.name, FedAvg)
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
    return construct(kind, options, "strategy.name")


def _aggregator(config: Config, example: tuple[nn.Module, Tensor] | None) -> Aggregator:
    """Built-in or a user's, it is made alike. One that requires `model` and `inputs` gets them, and any `seed`."""
    settings, factory = config.strategy, aggregator_factory(config)
    options = settings.aggregator_args
    if (keys := settings._aggregator_keys) is not None:
        options = accepted_arguments(factory, {argument: getattr(settings, key) for argument, key in keys.items()})
    arguments = inspect.signature(factory).parameters if callable(factory) else {}
    if example and {"model", "inputs"} <= {name for name, one in arguments.items() if one.default is one.empty}:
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


def _check_combination(strategy: FedAvg, config: Config) -> None:
    aggregator = strategy.aggregator
    if strategy.kept.names and aggregator._reorders_units:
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
    if strategy._packing and strategy._packing.codec and strategy._needs_whole_arrays:
        raise InputError(
            f"{config.strategy.name} overrides configure_train or aggregate_train, so it needs whole arrays, and "
            "upload.name would send others; use a local method's `configure`, or an Aggregator, in its place"
        )
    if getattr(aggregator, "_clips_on_clients", False) and not config.client.mods:
        raise InputError(f"the strategy counts on its clients to clip their updates, and {NEEDS_A_MOD}")
