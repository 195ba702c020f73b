"""`fedalign.strategies.corrections`, as the server halves of local methods."""

from collections.abc import Sequence
from typing import Any

from flwr.app import ArrayRecord

from fedalign import methods
from fedalign.messages import State, decode, encode
from fedalign.strategies.server_half import ServerHalf


class Correction(ServerHalf):
    def order(self) -> dict[str, Any]:
        return super().entries()

    def shared_records(self) -> dict[str, ArrayRecord]:
        return {key: encode(tensors) for key, tensors in super().broadcast().items()}

    def client_records(self, client: int) -> dict[str, ArrayRecord]:
        return {key: encode(tensors) for key, tensors in super().state_of(client).items()}

    def entries(self) -> dict[str, Any]:
        return self.order()

    def broadcast(self) -> dict[str, State]:
        return {key: decode(record) for key, record in self.shared_records().items()}

    def state_of(self, client: int) -> dict[str, State]:
        return {key: decode(record) for key, record in self.client_records(client).items()}


class Proximal(Correction):
    def __init__(self, mu: float) -> None:
        super().__init__(methods.FedProx(mu), entries={"correction": "prox", "proximal-mu": mu})


class Scaffold(Correction):
    def __init__(self, shares: Sequence[float]) -> None:
        super().__init__(methods.Scaffold(), shares=shares, entries={"correction": "scaffold"})


class FedDyn(Correction):
    def __init__(self, alpha: float, shares: Sequence[float], parameters: Sequence[str]) -> None:
        super().__init__(methods.FedDyn(alpha), shares=shares, entries={"correction": "feddyn", "feddyn-alpha": alpha})
