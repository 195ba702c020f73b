"""The arguments of Flower's own FedAvg, so that a ServerApp can swap it for one of ours."""

from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedalign.clients import messages
from fedalign.errors import InputError

Combine = Callable[[list[RecordDict], str], MetricRecord]


@dataclass(frozen=True, kw_only=True)
class FlowerOptions:
    """Each means what it does in Flower. `train_metrics_aggr_fn` is given the replies without their arrays."""

    fraction_train: float | None = None
    min_train_nodes: int | None = None
    min_evaluate_nodes: int = 1
    min_available_nodes: int | None = None
    weighted_by_key: str = messages.EXAMPLES
    arrayrecord_key: str = messages.ARRAYS
    configrecord_key: str = messages.CONFIG
    train_metrics_aggr_fn: Combine | None = None
    evaluate_metrics_aggr_fn: Combine | None = None

    def sample_size(self, clients: int, nearest: int, *, to_train: bool) -> int:
        """How many of the `clients` to ask, given the count `nearest` to their share."""
        if to_train and self.fraction_train is not None:
            # Flower rounds down, and takes at least two.
            nearest = max(int(clients * self.fraction_train), 2 if self.min_train_nodes is None else 1)
        return min(clients, max(nearest, (self.min_train_nodes or 1) if to_train else self.min_evaluate_nodes))

    def combine_evaluations(self, contents: list[RecordDict]) -> MetricRecord:
        return (self.evaluate_metrics_aggr_fn or aggregate_metricrecords)(contents, self.weighted_by_key)

    def check_usual_keys(self) -> None:
        for name in ("weighted_by_key", "arrayrecord_key", "configrecord_key"):
            if getattr(self, name) != getattr(FlowerOptions, name):
                raise InputError(f"fedalign's own clients need {name} = {getattr(FlowerOptions, name)!r}")
