"""What a round works on: the server's state, a client's accepted update, and the round's record and running sums."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    downloads: dict[int, int] = field(default_factory=dict)
    """The bytes that each client received."""
    uploads: dict[int, int] = field(default_factory=dict)
    """The bytes that each client sent, for those whose upload was accepted."""
    polled: dict[int, int] = field(default_factory=dict)
    """The clients that the sampler polled, each with the part of its `downloads` that the poll took."""
    arrival: Callable[[int], float] | None = None
    """With a clock: returns the time at which a client's update arrives, once that client has replied."""
    ended: float | None = None
    """The time at which the round ends, which a protocol sets if it does not wait for the whole cohort."""
    own_start: Callable[[int], State] | None = None
    """Returns the model that a client starts from, if clients have models of their own and not `start`."""
    edges: list[tuple[int, int]] | None = None
    """The pairs of the cohort whose models meet, if not all do."""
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

    @property
    def bytes_down(self) -> int:
        return sum(self.downloads.values())

    @property
    def bytes_up(self) -> int:
        return sum(self.uploads.values())

    def update_by(self, client: int, examples: float, change: State, metrics: dict[str, Any] | None = None) -> Update:
        """An update that moves the round's first model by `change`, for a protocol to deliver."""
        square_norm = sum(square_norms([change[name] for name in self.parameters]))
        return Update(client, examples, self.moved_by(change), change, square_norm, metrics or {}, {})

    def with_sums_of(self, other: "Round") -> "Round":
        """A copy of this round, as if its updates had been those that were added to `other`."""
        sums = "accepted", "examples", "change_sum", "_square_norm_sum", "_metric_sums"
        return replace(self, **{name: getattr(other, name) for name in sums})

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


def difference(model: State, other: State) -> State:
    """`model` less `other`, in the types of `widened`. A constant buffer's −inf, as in an attention mask, gives 0."""
    ends, starts = widened(list(model.values())), widened([other[name] for name in model])
    return {name: (end - start).nan_to_num_(0.0) for name, end, start in zip(model, ends, starts, strict=True)}


def contiguous_copy(state: State) -> State:
    """A copy of `state` in the memory layout that a file gives back, so that a resumed run rounds alike."""
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}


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
