"""The server's half of the drift corrections.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more. `shares` are the clients' shares of all examples.
"""

from collections.abc import Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord

from fedalign import messages
from fedalign.messages import State, encode
from fedalign.strategies.memory import Stateful
from fedalign.strategies.updates import Update

_SERVER = "server"


class Correction(Stateful):
    """No correction."""

    def order(self) -> dict[str, Any]:
        return {}

    def shared_records(self) -> dict[str, ArrayRecord]:
        return {}

    def client_records(self, client: int) -> dict[str, ArrayRecord]:
        own = self.memory.get(str(client))
        return {messages.CLIENT_STATE: encode(own)} if own else {}

    def add(self, update: Update) -> None:
        pass

    def finish(self, state: State) -> State:
        return state

    def _kept(self, owner: str, like: State) -> State:
        if owner not in self.memory:
            self.memory[owner] = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
        return self.memory[owner]


class Proximal(Correction):
    """FedProx (Li et al., arXiv 1812.06127): clients add (μ/2)·‖w − w_global‖² to their loss."""

    def __init__(self, mu: float) -> None:
        self._mu = mu

    def order(self) -> dict[str, Any]:
        return {"correction": "prox", "proximal-mu": self._mu}


class Scaffold(Correction):
    """SCAFFOLD (Karimireddy et al., arXiv 1910.06378): c stays the weighted mean of every client's cᵢ."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._shares = shares

    def order(self) -> dict[str, Any]:
        return {"correction": "scaffold"}

    def shared_records(self) -> dict[str, ArrayRecord]:
        return {messages.SERVER_STATE: encode(self.memory[_SERVER])} if _SERVER in self.memory else {}

    def add(self, update: Update) -> None:
        variate = update.extras[messages.CLIENT_STATE]
        server, own = self._kept(_SERVER, variate), self._kept(str(update.client), variate)
        for name, new in variate.items():
            server[name].add_(new - own[name], alpha=self._shares[update.client])
            own[name].copy_(new)


class FedDyn(Correction):
    """FedDyn (Acar et al., arXiv 2111.04263): hᵢ ← hᵢ − α·(wᵢ − w), h is their weighted mean, and w ← mean − h/α."""

    def __init__(self, alpha: float, shares: Sequence[float], parameters: Sequence[str]) -> None:
        self._alpha, self._shares, self._parameters = alpha, shares, parameters

    def order(self) -> dict[str, Any]:
        return {"correction": "feddyn", "feddyn-alpha": self._alpha}

    def add(self, update: Update) -> None:
        change = {name: update.change[name] for name in self._parameters}
        server, own = self._kept(_SERVER, change), self._kept(str(update.client), change)
        for name, tensor in change.items():
            own[name].sub_(tensor, alpha=self._alpha)
            server[name].sub_(tensor, alpha=self._alpha * self._shares[update.client])

    def finish(self, state: State) -> State:
        return state | {name: state[name] - tensor / self._alpha for name, tensor in self.memory[_SERVER].items()}
