"""What a round works on: the server's state, a client's accepted update, and the round's record and running sums."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedalign.clients.messages import State
from fedalign.clients.uploads import Packing
from fedalign.config.training import ClientSettings
from fedalign.masks import Mask
from fedalign.training.foreach import apply_all, copy_all, map_all
from fedalign.training.schedules import Workload, workload


@dataclass(frozen=True)
class ServerState:
    """What a round starts from. Whatever else lasts between rounds is in the `memory` of the strategy's parts."""

    number: int
    """The round to come, counted from 1."""
    model: State
    parameters: list[str]
    """The names in `model` that train; the rest are buffers."""
    sizes: Sequence[int] | None
    """Each client's examples, where the server knows them."""


@dataclass(frozen=True)
class ClientSetup:
    """What fedalign's server knows of its own clients. Of a ClientApp of the user's, it knows none of this."""

    training: ClientSettings = field(default_factory=ClientSettings)
    tied: Mapping[str, str] = field(default_factory=dict)
    """For a parameter with several names, each later name (an alias) and the first."""
    packing: Packing | None = None
    """How the clients shrink their uploads."""
    independent_init: bool = False
    """Whether each client draws its own first weights, frozen ones included."""
    is_pooled: bool = False
    """Whether one client stands for centralised training, in which nothing travels."""


@dataclass(frozen=True)
class Update:
    """An accepted reply."""

    client: int
    examples: float
    state: State
    """The client's model. Read it only: it shares the message's memory."""
    change: State
    """The delta: that model less the one that the round started from."""
    square_norm: float
    """The squared norm of the change in the parameters."""
    metrics: dict[str, Any]
    extras: dict[str, State]
    """The reply's other array records."""


@dataclass
class Round:
    """One round, as the server knows it so far."""

    number: int
    start: State
    parameters: list[str]
    """The names in `start` that train; the rest are buffers."""
    cohort: list[int]
    dropped: list[int]
    frozen: State = field(default_factory=dict)
    """True for the entries that no client trains in this round."""
    rejected: dict[int, str] = field(default_factory=dict)
    accepted: int = 0
    examples: float = 0
    bytes_down: int = 0
    bytes_up: int = 0
    mask: Mask | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """The entries that `configure_train` was given."""
    client_config: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Further entries for single clients, which an aggregator may add in `begin`."""
    previous: State = field(default_factory=dict)
    """The global model, where a method's `prepare` has made `start` another."""
    sizes: Sequence[int] | None = None
    """Each client's examples, where the server knows them."""
    setup: ClientSetup = field(default_factory=ClientSetup)
    kept_local: frozenset[str] = frozenset()
    """The names in `start` that stay with each client."""
    sent: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The entries of each client's message."""
    broadcast: dict[str, State] = field(default_factory=dict)
    """What the methods send to every client, by record."""
    listeners: list[Callable[[Update], None]] = field(default_factory=list)
    """Each is called with every accepted update."""
    all_examples: Callable[[], float] | None = None
    """Returns what `examples` will be once every reply is in."""
    change_sum: State = field(default_factory=dict)
    """The accepted clients' changes, each times its examples."""
    _square_norm_sum: float = 0.0
    _metric_sums: dict[str, float] = field(default_factory=dict)

    def add(self, update: Update) -> None:
        """Add `update` to the running sums."""
        # Summing deltas, not weights, loses less to rounding and leaves an unchanged entry exactly as it was.
        if not self.change_sum:
            self.change_sum = {name: torch.zeros_like(change) for name, change in update.change.items()}
        deltas = [update.change[name] for name in self.change_sum]
        apply_all(partial(torch._foreach_add_, alpha=update.examples), list(self.change_sum.values()), deltas)
        self._square_norm_sum += update.examples * update.square_norm
        for key, value in update.metrics.items():
            if isinstance(value, int | float):
                self._metric_sums[key] = self._metric_sums.get(key, 0.0) + update.examples * value
        self.examples += update.examples
        self.accepted += 1

    def mean_change(self) -> State:
        """The accepted clients' changes, weighted by their examples."""
        return {name: total / self.examples for name, total in self.change_sum.items()}

    def mean_state(self) -> State:
        """The accepted clients' models, weighted by their examples."""
        return self.moved_by(self.mean_change())

    def mean_metrics(self) -> dict[str, float]:
        return {key: total / self.examples for key, total in self._metric_sums.items()}

    def moved_by(self, change: State) -> State:
        """The round's first model plus `change`."""
        starts = widened(list(self.start.values()))
        return self.typed({name: start + change[name] for name, start in zip(self.start, starts, strict=True)})

    def typed(self, state: State) -> State:
        """`state` in the model's own types: integer buffers are rounded."""
        return {
            name: (state[name] if start.is_floating_point() else state[name].double().round()).to(start.dtype)
            for name, start in self.start.items()
        }

    def update_norm(self, state: State) -> float:
        """How far the parameters of `state` are from the global model's before this round."""
        before = self.previous or self.start
        return math.sqrt(sum(square_norms([state[name] - before[name] for name in self.parameters])))

    def client_distance(self, state: State) -> float:
        """The clients' weighted root-mean-square distance from `state`, from sums alone."""
        mean = self.mean_change()
        spread = self._square_norm_sum / self.examples - sum(square_norms([mean[name] for name in self.parameters]))
        offset = sum(square_norms([state[name] - self.start[name] - mean[name] for name in self.parameters]))
        return math.sqrt(max(spread, 0.0) + offset)

    def workload(self, client: int) -> Workload:
        """The steps and learning rate that `client` was told to use; zeros in a ServerApp of the user's."""
        if self.sizes is None:
            return Workload(0, 0, 0.0)
        return workload(self.setup.training, self.sizes[client], self.sent[client])


def widened(tensors: list[Tensor]) -> list[Tensor]:
    """Convert the `tensors` that are not float32, such as BatchNorm's counters, to float64."""
    wide = [one if one.dtype == torch.float32 else torch.empty_like(one, dtype=torch.float64) for one in tensors]
    if others := [index for index, one in enumerate(tensors) if one is not wide[index]]:
        apply_all(lambda old, new: copy_all(new, old), *([both[index] for index in others] for both in (tensors, wide)))
    return wide


def square_norms(tensors: list[Tensor]) -> list[float]:
    """Each tensor's squared L2 norm, with one wait for a GPU."""
    if tensors and tensors[0].device.type != "cpu":
        return [norm * norm for norm in torch.stack(map_all(torch._foreach_norm, tensors)).tolist()]
    vectors = (tensor if tensor.ndim == 1 else tensor.ravel() for tensor in tensors)
    return [vector.dot(vector).item() for vector in vectors]
