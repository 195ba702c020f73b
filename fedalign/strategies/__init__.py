"""Flower strategies, and the parts that they combine with."""

from fedalign.strategies.aggregators import (
    Aggregator,
    FedAdam,
    FedAvgM,
    FedYogi,
    FlowerAggregator,
    Matched,
    Median,
    Nesterov,
    TrimmedMean,
)
from fedalign.strategies.anchored import Anchored
from fedalign.strategies.barrier_report import BarrierReport
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.masked import FedPFN, FedPNU
from fedalign.strategies.parts import CohortRequest, Protocol, Sampler, UpdateStep
from fedalign.strategies.power_of_choice import PowerOfChoice
from fedalign.strategies.protocols import Asynchronous, FedAsync, FedBuff, Gossip
from fedalign.strategies.updates import Round, ServerState, Update
from fedalign.training.needs import Needs

__all__ = [
    "Aggregator",
    "Anchored",
    "Asynchronous",
    "BarrierReport",
    "CohortRequest",
    "FedAdam",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedPFN",
    "FedPNU",
    "FedYogi",
    "FlowerAggregator",
    "Gossip",
    "Matched",
    "Median",
    "Needs",
    "Nesterov",
    "PowerOfChoice",
    "Protocol",
    "Round",
    "Sampler",
    "ServerState",
    "TrimmedMean",
    "Update",
    "UpdateStep",
]
