"""Clients that lag or lie, as update steps.

The attacks that forge an update are sign flipping, and ALIE (Baruch et al., arXiv 1902.06156). Such attackers see every
honest update of the round, so they are played on the server, before any other part sees a reply.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fedalign.clients.messages import State
from fedalign.config.uploads import FORGERIES, AttackSettings
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies.fedavg import cohort_size
from fedalign.strategies.parts import UpdateStep
from fedalign.strategies.updates import Round, Update, square_norms


class Stragglers(UpdateStep):
    """Tells a `share` of the sampled clients to take from one to all but one of their steps, uniformly.

    This follows Li et al. (arXiv 1812.06127), whose stragglers lose whole epochs.
    With `by_coin` the share is each client's own chance, so that no client's presence affects another client.
    """

    def __init__(self, share: float, seed: int, *, by_coin: bool) -> None:
        self._share, self._seed, self._by_coin = share, seed, by_coin

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        cohort = cohort_size(len(experiment.federation.client_sizes(0)), strategy.fraction)
        if not self._by_coin and self._share * cohort < 0.5:
            raise InputError(f"stragglers.share = {self._share:g} of a round's {cohort} clients is no client")

    def edit_tasks(self, current: Round) -> None:
        sampled = [*current.cohort, *current.dropped]
        draws = {one: numpy_rng(self._seed, "stragglers", current.number, one).random(2).tolist() for one in sampled}
        if self._by_coin:
            count = sum(coin < self._share for coin, _ in draws.values())
        else:
            count = int(self._share * len(sampled) + 0.5)
        for client in sorted(sampled, key=draws.__getitem__)[:count]:
            # A client that dropped out was sent nothing.
            if client in current.sent:
                steps = 1 + int(draws[client][1] * (current.workload(client).steps - 1))
                current.sent[client] = current.sent[client] | {"steps": steps}


class Attack(UpdateStep):
    """Replaces the updates of the attacking `clients` as `settings` say. A label flipper's update passes unchanged.

    μ and σ are the honest updates' unweighted mean and sample deviation. ALIE's s is fixed, where the paper derives it
    from the number of attackers. An attacker's buffers, examples and metrics stay honest, and in a round with no honest
    reply it sends no change.
    """

    def __init__(self, settings: AttackSettings, clients: frozenset[int]) -> None:
        self._name, self._clients = settings.name, clients
        self._strength = FORGERIES.get(settings.name, 0) if settings.strength is None else settings.strength

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        if self._name in FORGERIES and set(strategy.parameter_names) <= set(strategy.kept.names):
            warnings.warn("attack.name does nothing, since the clients keep every weight and send none", stacklevel=1)

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        attackers = sorted(self._clients.intersection(current.cohort))
        return {"attackers": attackers} if attackers else {}

    def process(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        """Yield the honest updates, and then the attackers' forgeries."""
        if self._name not in FORGERIES or self._clients.isdisjoint(current.cohort):
            yield from updates
            return
        names = [name for name in current.parameters if name not in current.kept_local]
        mean, squares = ({name: torch.zeros_like(current.start[name]) for name in names} for _ in range(2))
        honest, waiting, tied = 0, [], current.setup.tied
        for update in updates:
            if update.client in self._clients:
                # An attacker keeps its buffers and metrics. Its parameters are dropped now, to save memory.
                waiting.append(_forged(update, {name: current.start[name] for name in names}, mean, 0.0, tied))
                continue
            # Welford's method, which needs no update twice.
            honest += 1
            for name in names:
                distance = update.change[name] - mean[name]
                mean[name].add_(distance, alpha=1 / honest)
                squares[name].addcmul_(distance, distance, value=1 - 1 / honest)
            yield update
        if self._name == "sign-flip":
            change = {name: -self._strength * mean[name] for name in names}
        else:
            change = {name: mean[name] + self._strength * (squares[name] / max(1, honest - 1)).sqrt() for name in names}
        model = {name: current.start[name] + change[name] for name in names}
        square_norm = sum(square_norms(list(change.values())))
        yield from (_forged(update, model, change, square_norm, tied) for update in waiting)


def _forged(update: Update, model: State, change: State, square_norm: float, tied: Mapping[str, str]) -> Update:
    def overwritten(own: State, forged: State) -> State:
        return {name: forged.get(tied.get(name, name), tensor) for name, tensor in own.items()}

    state, change = overwritten(update.state, model), overwritten(update.change, change)
    return replace(update, state=state, change=change, square_norm=square_norm)
