"""Put a config's strategy together from its parts."""

from collections.abc import Callable
from typing import Any

from flwr.serverapp.strategy import Strategy

from fedalign.config import Config
from fedalign.config.training import STRATEGIES
from fedalign.errors import InputError
from fedalign.imports import load_object
from fedalign.strategies import aggregators, corrections
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.masked import FedPFN, FedPNU


def build_strategy(config: Config, parameters: list[str], client_sizes: list[int]) -> FedAvg:
    settings = config.strategy
    options: dict[str, Any] = settings.model_dump(include={"fraction", "dropout", "min_replies"})
    options |= {"seed": config.seed, "parameter_names": parameters, "aggregator": _aggregator(config)}
    kind: Any = {"fedpfn": FedPFN, "fedpnu": FedPNU}.get(settings.name, FedAvg)
    if settings.name not in STRATEGIES:
        kind = load_object(settings.name, "strategy.name")
        if not (isinstance(kind, type) and issubclass(kind, Strategy)):
            raise InputError(f"strategy.name: {settings.name} is not a Flower strategy class")
        if issubclass(kind, FedAvg):
            options |= settings.args
        elif settings.aggregator == "mean":
            wrapped = _construct(kind, settings.args, "strategy.name")
            kind, options["aggregator"] = FedAvg, FlowerAggregator(wrapped, seed=config.seed, lr=config.client.lr)
        else:
            raise InputError(f"{settings.name} aggregates by itself, which conflicts with strategy.aggregator")
    if issubclass(kind, FedPFN):
        options = settings.model_dump(include={"mask_ratio", "mask_every", "mask_layers", "prune"}) | options
    strategy: FedAvg = _construct(kind, options, "strategy.name")
    strategy.correction = _correction(config, parameters, client_sizes)
    is_proximal = isinstance(strategy.aggregator, FlowerAggregator) and strategy.aggregator.is_proximal
    if is_proximal and settings.chosen_correction != "none":
        raise InputError(
            f"Flower's FedProx has its own correction, which conflicts with {settings.chosen_correction!r}"
        )
    return strategy


def _aggregator(config: Config) -> Aggregator:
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
    factory = load_object(settings.aggregator, "strategy.aggregator")
    made = _construct(factory, settings.aggregator_args, "strategy.aggregator")
    if isinstance(made, Strategy):
        return FlowerAggregator(made, seed=config.seed, lr=config.client.lr)
    if not isinstance(made, Aggregator):
        raise InputError(f"strategy.aggregator: {settings.aggregator} is neither an Aggregator nor a Flower strategy")
    return made


def _correction(config: Config, parameters: list[str], client_sizes: list[int]) -> corrections.Correction:
    total = sum(client_sizes)
    shares = [size / total for size in client_sizes]
    match config.strategy.chosen_correction:
        case "prox":
            return corrections.Proximal(config.strategy.prox_mu)
        case "scaffold":
            return corrections.Scaffold(shares)
        case "feddyn":
            return corrections.FedDyn(config.strategy.feddyn_alpha, shares, parameters)
    return corrections.Correction()


def _construct(factory: Callable[..., Any], options: dict[str, Any], key: str) -> Any:
    try:
        return factory(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: cannot make {getattr(factory, '__name__', factory)}: {error}") from error
