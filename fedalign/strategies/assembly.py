"""Put a config's strategy together from its parts."""

from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.training import STRATEGIES
from fedalign.errors import InputError
from fedalign.imports import construct, load_object
from fedalign.methods.assembly import configured_methods, correction_entries, correction_of
from fedalign.seeding import seeded_globals
from fedalign.strategies import aggregators
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.masked import FedPFN, FedPNU
from fedalign.strategies.personal import KeptLocal, kept_names
from fedalign.strategies.server_half import ServerHalf


def build_strategy(
    config: Config, parameters: list[str], client_sizes: list[int], example: tuple[nn.Module, Tensor] | None = None
) -> FedAvg:
    """The strategy that `config` names, for a model with these trainable `parameters` and these `client_sizes`.

    `example` is that model and a few of its inputs, for the parts that must see it.
    """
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
    strategy: FedAvg = construct(kind, options, "strategy.name")
    total, entries = sum(client_sizes), correction_entries(config)
    shares = [size / total for size in client_sizes]
    strategy.correction = ServerHalf(correction_of(entries), shares=shares, entries=entries)
    strategy.local_methods = [ServerHalf(method, slot, shares) for slot, method in configured_methods(config).items()]
    if example and settings.name != "centralised":
        strategy.kept = KeptLocal(kept_names(settings.kept_local, *example), shares)
    if example:
        for half in strategy.local_methods:
            with seeded_globals(config.seed, "setup"):
                half.method.setup(*example)
    if strategy.kept.names and isinstance(strategy.aggregator, aggregators.Matched):
        raise InputError(
            "the matched aggregator reorders a client's units, which its kept-local layers would not follow"
        )
    is_proximal = isinstance(strategy.aggregator, FlowerAggregator) and strategy.aggregator.is_proximal
    if is_proximal and settings.chosen_correction != "none":
        raise InputError(
            f"Flower's FedProx has its own correction, which conflicts with {settings.chosen_correction!r}"
        )
    return strategy


def _aggregator(config: Config, example: tuple[nn.Module, Tensor] | None) -> Aggregator:
    settings = config.strategy
    rate = {} if settings.server_lr is None else {"lr": settings.server_lr}
    match settings.aggregator:
        case "mean":
            return Aggregator()
        case "fedavgm":
            return aggregators.FedAvgM(momentum=settings.server_momentum, **rate)
        case "fedadam" | "fedyogi":
            kind = aggregators.FedAdam if settings.aggregator == "fedadam" else aggregators.FedYogi
            return kind(beta1=settings.server_momentum, beta2=settings.server_beta2, tau=settings.server_tau, **rate)
        case "median":
            return aggregators.Median()
        case "trimmed-mean":
            return aggregators.TrimmedMean(settings.trim)
        case "matched" if example:
            return aggregators.Matched(*example, seed=config.seed)
    factory = load_object(settings.aggregator, "strategy.aggregator")
    made = construct(factory, settings.aggregator_args, "strategy.aggregator")
    if isinstance(made, Strategy):
        return _wrapped(made, settings.aggregator_args, config)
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
