"""Ways to turn a round's replies into the next model."""

from fedalign.strategies.aggregators.base import Aggregator
from fedalign.strategies.aggregators.flower import FlowerAggregator
from fedalign.strategies.aggregators.matched import Matched
from fedalign.strategies.aggregators.optimizers import FedAdam, FedAvgM, FedYogi, Nesterov
from fedalign.strategies.aggregators.robust import Median, TrimmedMean

__all__ = [
    "Aggregator",
    "FedAdam",
    "FedAvgM",
    "FedYogi",
    "FlowerAggregator",
    "Matched",
    "Median",
    "Nesterov",
    "TrimmedMean",
]
