"""`fedalign.strategies.corrections`, as the server halves of local methods."""

from collections.abc import Sequence

from fedalign import methods
from fedalign.strategies.server_half import ServerHalf as Correction


class Proximal(Correction):
    def __init__(self, mu: float) -> None:
        super().__init__(methods.FedProx(mu), entries={"correction": "prox", "proximal-mu": mu})


class Scaffold(Correction):
    def __init__(self, shares: Sequence[float]) -> None:
        super().__init__(methods.Scaffold(), shares=shares, entries={"correction": "scaffold"})


class FedDyn(Correction):
    def __init__(self, alpha: float, shares: Sequence[float], parameters: Sequence[str]) -> None:
        super().__init__(methods.FedDyn(alpha), shares=shares, entries={"correction": "feddyn", "feddyn-alpha": alpha})
