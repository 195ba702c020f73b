"""What the asynchronous protocols share: a fixed number of clients at work, and their updates in flight."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch

from fedalign.clients.messages import State, retied
from fedalign.config import Config
from fedalign.errors import RunError
from fedalign.runs.experiment import Experiment
from fedalign.strategies.fedavg import cohort_size
from fedalign.strategies.parts import CohortRequest, Protocol
from fedalign.strategies.protocols.conflicts import refuse_conflicts
from fedalign.strategies.updates import Round, ServerState, Update, contiguous_copy


class Flight(NamedTuple):
    """An update on its way. `step` counts the server's steps before its client's download, and `size` is in bytes."""

    arrival: float
    step: int
    client: int
    examples: float
    size: int


class Asynchronous(Protocol):
    """Each round starts clients in place of those that have finished, and then takes the `buffer` earliest arrivals.

    A client trains in the round in which it starts, and its update waits in `memory` until the clock reaches it. So
    memory follows the clients at work. Barriers and `train_loss` describe the clients that started in the round.
    A round whose new clients all drop out makes no step. Under a mask, an update carries its own round's mask, and an
    entry stays as it is only if it was frozen for every update in the step.

    Args:
        buffer: The arrivals that make one step of the server.
        staleness_power: An update that is τ steps stale is multiplied by 1 / (1 + τ) to this power.
    """

    needs_clock = True

    def __init__(self, buffer: int = 5, staleness_power: float = 0.5) -> None:
        self.buffer, self.staleness_power = buffer, staleness_power

    def carried(self, current: Round, update: Update) -> State:
        """The tensors to hold while `update` is in flight, under the model's names."""
        raise NotImplementedError

    def change(self, current: Round, carried: State) -> State:
        """How far an update with no staleness would move the `current` round's model, given what was `carried`."""
        raise NotImplementedError

    def conflicts(self, config: Config, strategy: Any) -> Iterator[str]:
        """A clause on each setting that this protocol cannot work with."""
        if config.client.independent_init:
            yield "client.independent_init gives updates that start from no model of the server's"
        if config.strategy.aggregator.endswith("regmean"):
            yield f'strategy.aggregator = "{config.strategy.aggregator}" needs clients that start from one model'
        if strategy.min_replies > self.buffer:
            yield f"strategy.min_replies is {strategy.min_replies}, and a round starts {self.buffer} client(s)"

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        found = list(self.conflicts(experiment.config, strategy))
        if self.buffer > (at_work := cohort_size(len(experiment.federation.client_sizes(0)), strategy.fraction)):
            found.append(f"protocol.buffer is {self.buffer}, and strategy.fraction puts {at_work} client(s) to work")
        refuse_conflicts(self, experiment.config, strategy, found)

    def admit(self, state: ServerState, request: CohortRequest) -> CohortRequest:
        busy = {flight.client for flight in self._flights()}
        idle = [client for client in request.candidates if client not in busy]
        return replace(request, candidates=idle, count=request.count - len(busy))

    def deliver(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        if current.arrival is None:
            raise RunError(f"{type(self).__name__} needs the simulated clock; name it in a config's protocol.name")
        flights, step = self._flights(), int(self.memory.get("queue", {}).get("steps", 0))
        for update in updates:
            client = update.client
            flights.append(Flight(current.arrival(client), step, client, update.examples, current.uploads[client]))
            self._hold(current, update)
        flights.sort()
        arrived, waiting = flights[: self.buffer], flights[self.buffer :]
        staleness = [step - flight.step for flight in arrived]
        self.memory["queue"] = {
            "flights": torch.tensor(waiting, dtype=torch.float64),
            "steps": torch.tensor(step + 1),
            "staleness": torch.tensor(staleness),
        }
        current.ended = max((flight.arrival for flight in arrived), default=None)
        current.uploads = {flight.client: flight.size for flight in arrived}
        # The order of a synchronous round, so that the sums round alike.
        for place, flight in enumerate(sorted(arrived, key=lambda flight: (-flight.examples, flight.client))):
            carried, frozen, metrics = self._take(current, flight.client)
            before = current.frozen if place else frozen
            current.frozen = {name: before[name] & frozen[name] for name in before if name in frozen}
            discount = (1 + step - flight.step) ** -self.staleness_power
            change = {name: discount * tensor for name, tensor in self.change(current, carried).items()}
            yield current.update_by(flight.client, flight.examples, retied(change, current.setup.tied), metrics)

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        if current.ended is None:
            return {}
        staleness = self.memory["queue"]["staleness"].tolist()
        return {"staleness": fmean(staleness), "max_staleness": max(staleness)}

    def _flights(self) -> list[Flight]:
        rows = self.memory["queue"]["flights"].tolist() if "queue" in self.memory else []
        return [
            Flight(time, int(step), int(client), examples, int(size)) for time, step, client, examples, size in rows
        ]

    def _hold(self, current: Round, update: Update) -> None:
        held = {f"model/{name}": one for name, one in contiguous_copy(self.carried(current, update)).items()}
        held |= {f"frozen/{name}": frozen for name, frozen in current.frozen.items()}
        for key, value in update.metrics.items():
            # Only a barrier's round has the clients' `own_` scores, and an aggregator may expect equal keys.
            if isinstance(value, int | float) and not key.startswith("own_"):
                held[f"metrics/{key}"] = torch.tensor(value, dtype=torch.float64)
        self.memory[str(update.client)] = held

    def _take(self, current: Round, client: int) -> tuple[State, State, dict[str, float]]:
        held, start = self.memory.pop(str(client)), current.start
        carried, frozen = (
            {name: held[key].to(start[name].device) for name in start if (key := f"{kind}/{name}") in held}
            for kind in ("model", "frozen")
        )
        metrics = {key.removeprefix("metrics/"): held[key].item() for key in sorted(held) if key.startswith("metrics/")}
        return carried, frozen, metrics
