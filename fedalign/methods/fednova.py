"""Normalised averaging, FedNova (Wang et al., arXiv 2007.07481)."""

import torch

from fedalign.training.hooks import LocalMethod, Reply, ServerContext, State
from fedalign.training.needs import Needs


class FedNova(LocalMethod):
    """Replaces the mean update Σpᵢ·Δᵢ by (Σpᵢ·aᵢ)·Σpᵢ·Δᵢ/aᵢ, so that a client does not count more for its steps.

    pᵢ is a client's share of the round's examples, and aᵢ its effective steps. With equal steps it is FedAvg.

    τ steps at momentum β count as aᵢ = (τ − β·(1 − β^τ) / (1 − β)) / (1 − β). β is 0 for an optimiser with no momentum,
    such as Adam. With a proximal term or Nesterov's momentum, aᵢ is how far a constant gradient moves a weight. Under
    FedPNU, aᵢ is the sum over the two halves. As in the paper, aᵢ does not even out the clients' own learning rates.
    It corrects the weighted mean, so it refuses other aggregators, and goes before any method that uses that mean.

    Args:
        momentum: The momentum of the clients' optimiser, under which an early gradient moves the weights many times.
            By default a run takes it from its config.
    """

    capturable = True
    needs = Needs()
    nesterov = False
    mu = 0.0
    """Whether the momentum is Nesterov's, and the strength of any proximal term. A run fills both in."""

    def __init__(self, momentum: float | None = None) -> None:
        self.momentum = momentum

    def effective_steps(self, steps: int, lr: float = 0.0) -> float:
        """How far this many `steps` with a constant gradient move a weight, in units of the learning rate `lr`.

        Examples:
            >>> FedNova(momentum=0.5).effective_steps(3)  # 1 + 1.5 + 1.75
            4.25
        """
        momentum = self.momentum or 0.0
        if not self.nesterov and not self.mu:
            return sum((steps - age) * momentum**age for age in range(steps))
        moved = velocity = 0.0
        for _ in range(steps):
            gradient = 1 - lr * self.mu * moved
            velocity = momentum * velocity + gradient
            moved += gradient + momentum * velocity if self.nesterov else velocity
        return moved

    def collect(self, server: ServerContext, reply: Reply) -> None:
        # Under FedPNU the second half starts with a fresh optimiser.
        second_half = reply.steps // 2 if server.mask_reverses else 0
        effective = sum(self.effective_steps(steps, reply.lr) for steps in (reply.steps - second_half, second_half))
        # Sums by examples, since `reply.weight` would hold every reply until the last is in.
        server.state[f"work/{reply.client}"] = torch.tensor([reply.examples, effective], dtype=torch.float64)
        for name, delta in reply.delta.items():
            for kind, scale in (("plain", reply.examples), ("normalised", reply.examples / effective)):
                if f"{kind}/{name}" not in server.state:
                    server.state[f"{kind}/{name}"] = torch.zeros_like(delta)
                server.state[f"{kind}/{name}"].add_(delta, alpha=scale)

    def finish(self, server: ServerContext, weights: State) -> State:
        sums = dict(server.state)
        server.state.clear()
        examples, effective = torch.stack([one for key, one in sums.items() if key.startswith("work/")]).T
        if (effective == effective[0]).all():
            return weights
        total, mean_steps = examples.sum().item(), (examples @ effective / examples.sum()).item()
        return weights | {
            name: weights[name] + (mean_steps * sums[f"normalised/{name}"] - sums[f"plain/{name}"]) / total
            for name in server.weights
        }
