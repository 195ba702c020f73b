"""FedACG (Kim et al., arXiv 2201.03172)."""

import torch

from fedalign.methods.fedprox import FedProx
from fedalign.training.hooks import ServerContext, State
from fedalign.training.needs import Needs


class FedACG(FedProx):
    """Clients start from the look-ahead w + λ·m, with a proximal term to it. Then m ← λ·m + Δ, and w ← w + m.

    Δ is what the aggregator adds to the look-ahead. A frozen entry does not look ahead, and keeps its momentum.

    Args:
        momentum: λ.
        mu: The proximal term's strength, as in `FedProx`.
    """

    needs = Needs(private=True)

    def __init__(self, momentum: float = 0.85, mu: float = 0.01) -> None:
        super().__init__(mu)
        self.momentum = momentum

    def prepare(self, server: ServerContext, weights: State) -> State:
        return weights | {name: weights[name] + self.momentum * velocity for name, velocity in server.state.items()}

    def finish(self, server: ServerContext, weights: State) -> State:
        for name, start in server.weights.items():
            before = server.state.get(name, torch.zeros_like(start))
            after = self.momentum * before + (weights[name] - start)
            server.state[name] = torch.where(server.frozen[name], before, after) if name in server.frozen else after
        return weights
