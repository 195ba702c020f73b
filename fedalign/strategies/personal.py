"""Tensors that stay with each client: FedBN (arXiv 2102.07623), FedPer (arXiv 1912.00818), local-only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from fedalign.clients.messages import State
from fedalign.strategies.parts import RoundPart
from fedalign.strategies.updates import Round, Update

if TYPE_CHECKING:
    from fedalign.strategies.round import Parts

# What a client holds until it first trains, and the weighted sum of all clients' offsets from that.
_START, _OFFSET = "start", "offset"


class KeptLocal(RoundPart):
    """Holds each client's own values of some tensors. The global model has their mean over all clients.

    Every client starts from the run's first weights. A mask freezes a client's own values. Aggregators and the server
    halves of methods see no change in a kept entry, so SCAFFOLD does not correct it. A reset acts on the mean, and
    then on every client's values.

    Args:
        names: The tensors. With none, this does nothing.
        shares: Each client's share of all examples.
    """

    storage_key = "kept"

    def __init__(self, names: Sequence[str] = (), shares: Sequence[float] = ()) -> None:
        self.names, self._shares = list(names), shares

    def begin(self, start: State) -> None:
        """Note the model that a round starts from. The first round's is where every client begins."""
        if self.names and _START not in self.memory:
            self.memory[_START] = {name: start[name].clone() for name in self.names}
            self.memory[_OFFSET] = {name: torch.zeros_like(start[name], dtype=torch.float64) for name in self.names}

    def of(self, client: int) -> State:
        """The values that `client` holds. Read them only."""
        return self.memory.get(str(client)) or self.memory.get(_START, {})

    def take(self, update: Update, current: Round) -> Update:
        """Keep the client's own values. Returns `update` as if they had not changed, for the other parts to see."""
        if not self.names:
            return update
        self._assign(update.client, {name: update.state[name].clone() for name in self.names})
        state = update.state | {name: current.start[name] for name in self.names}
        change = update.change | {name: torch.zeros_like(update.change[name]) for name in self.names}
        return replace(update, state=state, change=change)

    def mean(self) -> State:
        """The clients' weighted mean, in float64. A client that has not trained counts with its first values."""
        return {name: self.memory[_START][name] + self.memory[_OFFSET][name] for name in self.names}

    def follow_reset(self, before: State, after: State, retained: State) -> None:
        """Do to every client's values what a reset did to their mean, which went from `before` to `after`.

        `retained` is, entry by entry, how much of a client's distance from the mean is left.
        """

        def moved(own: State) -> State:
            made = dict(own)
            for name, share in retained.items():
                share, old, new = (one.to(own[name].device) for one in (share, before[name], after[name]))
                changed = (new + share * (own[name] - old)).to(own[name].dtype)
                made[name] = torch.where((share == 1) & (old == new), own[name], changed)
            return made

        if _START in self.memory and any(not torch.equal(before[name], after[name]) for name in retained):
            clients = sorted(map(int, filter(str.isdecimal, self.memory)))
            self.memory[_START] = moved(self.memory[_START])
            self.memory[_OFFSET] = {name: torch.zeros_like(total) for name, total in self.memory[_OFFSET].items()}
            for client in clients:
                self._assign(client, moved(self.of(client)), self.memory[_START])

    def _assign(self, client: int, own: State, counted_as: State | None = None) -> None:
        for name, old in (counted_as or self.of(client)).items():
            total = self.memory[_OFFSET][name]
            new, old = own[name].to(total), old.to(total)
            # A constant buffer may hold −inf, which no difference survives.
            total.add_(torch.where(new == old, 0, new - old), alpha=self._shares[client])
        self.memory[str(client)] = own


def own_tensors(parts: "Parts", client: int) -> State:
    """What `client` makes its own model from: its kept weights, and the state of any method that personalises."""
    personal = [half for half in parts.methods if half.method.overrides("personalise")]
    records = {record: state for half in personal for record, state in half.state_of(client).items()}
    return parts.kept.of(client) | {f"{key}/{name}": one for key in records for name, one in records[key].items()}
