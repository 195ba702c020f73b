"""Server optimisers, which take the mean change Δ as a step's direction.

Flower's own also step BatchNorm's statistics, and its FedAvgM keeps a copy of the model that would undo a reset.
Here buffers are averaged, moments start at zero, and an entry that is frozen for a whole round keeps its moments.
"""

import torch
from torch import Tensor

from fedalign.clients.messages import State
from fedalign.strategies.aggregators.base import Aggregator
from fedalign.strategies.updates import Round
from fedalign.training.needs import Needs


class _ServerOptimizer(Aggregator):
    needs = Needs(private=True)
    moments: tuple[str, ...]

    def advance(self, change: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        """The step, then the new moments."""
        raise NotImplementedError

    def finish(self, current: Round) -> State:
        change = current.mean_change()
        kept = [self.memory.setdefault(moment, {}) for moment in self.moments]
        for name in current.parameters:
            before = [tensors[name] if name in tensors else torch.zeros_like(change[name]) for tensors in kept]
            change[name], *after = self.advance(change[name], *before)
            for tensors, old, new in zip(kept, before, after, strict=True):
                tensors[name] = torch.where(current.frozen[name], old, new) if name in current.frozen else new
        return current.moved_by(change)


class FedAvgM(_ServerOptimizer):
    """Server momentum on the clients' mean delta Δ: m ← β·m + Δ; w ← w + lr·m (Hsu et al., arXiv 1909.06335).

    Args:
        lr: The server's learning rate.
        momentum: β, the decay of m.
    """

    needs = Needs(private=True)
    moments = ("momentum",)

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        self.lr, self.momentum = lr, momentum

    def advance(self, change: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        velocity = self.momentum * moments[0] + change
        return self.lr * velocity, velocity


class Nesterov(FedAvgM):
    """Nesterov momentum on the clients' mean delta Δ: m ← β·m + Δ; w ← w + lr·(Δ + β·m).

    With AdamW and `client.keep_optimizer` on the clients, it is DiLoCo (Douillard et al., arXiv 2311.08105).

    Args:
        lr: The server's learning rate.
        momentum: β, the decay of m.
    """

    needs = Needs(private=True)

    def __init__(self, lr: float = 0.7, momentum: float = 0.9) -> None:
        super().__init__(lr, momentum)

    def advance(self, change: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        velocity = self.momentum * moments[0] + change
        return self.lr * (change + self.momentum * velocity), velocity


class FedAdam(_ServerOptimizer):
    """Adam on the clients' mean delta Δ, without bias correction (Reddi et al., arXiv 2003.00295).

    m ← β₁·m + (1−β₁)·Δ; v ← β₂·v + (1−β₂)·Δ²; w ← w + lr·m / (√v + τ).

    Args:
        lr: The server's learning rate.
        beta1: β₁, the decay of the first moment m.
        beta2: β₂, the decay of the second moment v.
        tau: τ, added to the denominator.
    """

    needs = Needs(private=True)
    moments = ("first", "second")

    def __init__(self, lr: float = 0.01, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3) -> None:
        self.lr, self.beta1, self.beta2, self.tau = lr, beta1, beta2, tau

    def advance(self, change: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        first = self.beta1 * moments[0] + (1 - self.beta1) * change
        second = self.second_moment(moments[1], change.square())
        return self.lr * first / (second.sqrt() + self.tau), first, second

    def second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * second + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """`FedAdam` with Yogi's second moment: v ← v − (1−β₂)·Δ²·sign(v − Δ²).

    `lr`, `beta1`, `beta2` and `tau` are as in `FedAdam`.
    """

    needs = Needs(private=True)

    def second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return second - (1 - self.beta2) * square * torch.sign(second - square)
