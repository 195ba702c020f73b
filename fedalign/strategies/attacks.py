"""Attacks that forge an update from the honest ones: sign flipping, and ALIE (Baruch et al., arXiv 1902.06156).

Such attackers see every honest update of the round, so they are played on the server, before any part sees a reply.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from fedalign.clients.messages import State
from fedalign.config.uploads import FORGERIES, AttackSettings
from fedalign.strategies.updates import Round, Update, _square_norms


class Attack:
    """The `clients` that attack as `settings` say. `tied` gives each later name of a parameter its first."""

    def __init__(self, settings: AttackSettings, clients: frozenset[int], tied: Mapping[str, str]) -> None:
        self._name, self.clients, self._tied = settings.name, clients, tied
        self._strength = FORGERIES.get(settings.name, 0) if settings.strength is None else settings.strength

    def corrupt(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        """The `updates` as the server gets them: the honest ones, and then the attackers' forgeries."""
        if self._name not in FORGERIES or self.clients.isdisjoint(current.cohort):
            yield from updates
            return
        names = [name for name in current.parameters if name not in current._kept_local]
        mean, squares = ({name: torch.zeros_like(current.start[name]) for name in names} for _ in range(2))
        honest, waiting = 0, []
        for update in updates:
            if update.client in self.clients:
                # Its buffers and metrics stay its own. Its parameters are dropped now, to save memory.
                waiting.append(self._forged(update, {name: current.start[name] for name in names}, mean, 0.0))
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
        square_norm = sum(_square_norms(list(change.values())))
        yield from (self._forged(update, model, change, square_norm) for update in waiting)

    def _forged(self, update: Update, model: State, change: State, square_norm: float) -> Update:
        def over(own: State, forged: State) -> State:
            return {name: forged.get(self._tied.get(name, name), tensor) for name, tensor in own.items()}

        state, change = over(update.state, model), over(update.change, change)
        return replace(update, state=state, change=change, square_norm=square_norm)
