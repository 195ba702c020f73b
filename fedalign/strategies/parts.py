"""The kinds of part that a strategy is built from. `round.py` calls them, and knows no part by name.

    Sampler      who trains
    UpdateStep   one of an ordered list of things done to the updates: an attack, clipping, noise
    Protocol     which updates meet, and when
    Aggregator   how the updates become a model; see `aggregators`

The base class of each kind is its default.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedalign.clients.messages import State
from fedalign.seeding import numpy_rng
from fedalign.strategies.client_store import ClientStore
from fedalign.strategies.updates import Round, ServerState, Update

if TYPE_CHECKING:
    from fedalign.resets import Resets
    from fedalign.runs.experiment import Experiment


class RoundPart:
    """A part of a strategy, with its own checks, metrics and state."""

    @cached_property
    def storage_key(self) -> str:
        """Names the part's `memory` in a checkpoint. No two parts of a strategy may share a key."""
        return type(self).__name__

    @cached_property
    def memory(self) -> ClientStore:
        """Named sets of tensors that last from round to round, and go into checkpoints."""
        return ClientStore()

    def check_run(self, experiment: "Experiment", strategy: Any, resets: "Resets | None") -> None:
        """Before any training, raise InputError if this part cannot work in `experiment` with `strategy`."""

    def check_resume(self, folder: Path, last: dict[str, Any]) -> None:
        """Raise InputError if the run in `folder` may not carry on from the restored `memory` and its `last` line."""

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        """Return entries for the line of metrics of the `current` round, which made `model`."""
        return {}

    def withholds(self, key: str) -> bool:
        """Whether the figure named `key` must stay out of the run's files."""
        return False

    def forget(self, entries: State) -> None:
        """After a reset, zero what is kept for `entries`. "momentum/fc1.weight" counts as fc1.weight's too."""
        for owner in self.memory if entries else []:
            tensors = self.memory[owner]
            for name, tensor in tensors.items():
                cleared = entries.get(name, entries.get(name.rpartition("/")[2]))
                if cleared is not None and cleared.shape == tensor.shape:
                    tensors[name] = tensor.masked_fill(cleared.to(tensor.device), 0)
            self.memory[owner] = tensors


@dataclass(frozen=True)
class CohortRequest:
    """The cohort that a strategy asks its sampler for."""

    seed: int
    candidates: Sequence[int]
    count: int
    dropout: float
    """The chance that a sampled client drops out."""
    poll: Callable[[Sequence[int]], dict[int, float]] | None = None
    """Sends the global model to these clients, and returns each one's loss on its own training examples. A client that
    does not answer is left out."""
    polled: dict[int, int] = field(default_factory=dict)
    """The bytes that `poll` has sent to each client."""


class Sampler(RoundPart):
    """Chooses who trains: by default a fixed number of the candidates, uniformly and without replacement."""

    storage_key = "sampler"
    is_independent = False
    """Each client joins by its own coin. A round is then played even with no good reply."""
    is_secret = False
    """Who joined is secret, so no client's reply may stop the run."""

    def sample(self, state: ServerState, request: CohortRequest) -> list[int]:
        """Return the clients of the round that starts from `state`."""
        places = draw_clients(request.seed, "cohort", state.number, len(request.candidates), request.count)
        return [request.candidates[place] for place in places]

    def drop_outs(self, state: ServerState, request: CohortRequest, sampled: list[int]) -> list[int]:
        """Return the `sampled` clients that drop out."""
        if not request.dropout:
            return []
        coins = {client: numpy_rng(request.seed, "drop-out", state.number, client).random() for client in sampled}
        return [client for client in sampled if coins[client] < request.dropout]


class UpdateStep(RoundPart):
    """Something done to a round's updates before the aggregator sees them. By default, nothing."""

    def edit_tasks(self, current: Round) -> None:
        """Edit the entries in `current.sent`, before the clients get them."""

    def process(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        """Pass on, change, delay or drop each of the `updates`. Do not hold them all without need."""
        return updates

    def release(self, current: Round) -> Round:
        """Once every update is in, return the round as later steps and the aggregator may see it."""
        return current


class Protocol(RoundPart):
    """Decides which updates meet, and when. The default is synchronous: a round waits for its whole cohort."""

    storage_key = "protocol"
    needs_clock = False
    """True runs the simulated clock even if the config sets no key of it, so that `Round.arrival` is there."""
    has_own_models = False
    """True has each client train, and be scored by, its `model_of` in place of the global model."""

    def admit(self, state: ServerState, request: CohortRequest) -> CohortRequest:
        """Narrow `request` to the clients that are free to start, and to the number that may."""
        return request

    def begin(self, current: Round) -> None:
        """Start the `current` round, whose cohort is known."""

    def model_of(self, client: int) -> State:
        """With `has_own_models`: the model that `client` holds. Read it only."""
        raise NotImplementedError

    def deliver(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        """Return the updates that make the next model, given the `updates` of the clients that have just trained.

        A protocol may keep `updates` in `memory` for later rounds, and make others with `current.update_by`. If it
        delivers none, the model stays as it is. It may set `current.ended`, `frozen`, `uploads` and `downloads`.
        Local methods' `collect`, and kept-local weights, take in every client that trained, delivered or not.
        """
        return updates


def draw_clients(seed: int, purpose: str, number: int, clients: int, count: int) -> list[int]:
    """Draw `count` of the `clients` without replacement, for one `purpose` in round `number`."""
    return sorted(numpy_rng(seed, purpose, number).choice(clients, count, replace=False).tolist())
