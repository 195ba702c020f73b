"""Flower strategies, and the parts that they combine with."""

from fedalign.strategies.aggregators import (
    Aggregator,
    FedAdam,
    FedAvgM,
    FedYogi,
    FlowerAggregator,
    Matched,
    Median,
    TrimmedMean,
)
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.masked import FedPFN, FedPNU
from fedalign.strategies.parts import Protocol, Sampler, UpdateStep
from fedalign.strategies.updates import Round, Update
from fedalign.training.needs import Needs

__all__ = [
    "Aggregator",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedPFN",
    "FedPNU",
    "FedYogi",
    "FlowerAggregator",
    "Matched",
    "Median",
    "Needs",
    "Protocol",
    "Round",
    "Sampler",
    "TrimmedMean",
    "Update",
    "UpdateStep",
]
