"""FedDyn (Acar et al., arXiv 2111.04263)."""

import torch

from fedalign.training.hooks import ClientContext, LocalMethod, Reply, ServerContext, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class FedDyn(LocalMethod):
    """Adds −⟨hᵢ, w⟩ + (`alpha` / 2)·‖w − w_global‖² to the local loss.

    Then hᵢ ← hᵢ − α·(wᵢ − w_global), h is their weighted mean, and the aggregated model moves by −h/α. Where the
    paper has a plain mean, h weights all clients by their examples: under a stream, those of the first task. An entry
    that is frozen for a whole round keeps its hᵢ. FedDyn's authors clip gradients at 10, as `client.clip` does.
    """

    capturable = True
    needs = Needs()

    def __init__(self, alpha: float = 0.01) -> None:
        self.alpha = alpha

    def begin(self, client: ClientContext) -> State:
        return client.state or {name: torch.zeros_like(weight) for name, weight in client.weights.items()}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            gradient.sub_(step.context[name]).add_(step.weights[name] - step.global_weights[name], alpha=self.alpha)

    def collect(self, server: ServerContext, reply: Reply) -> None:
        for state, share in ((reply.state, 1.0), (server.state, reply.share)):
            for name, delta in reply.delta.items():
                if name not in state:
                    state[name] = torch.zeros_like(delta)
                state[name].sub_(delta, alpha=self.alpha * share)

    def finish(self, server: ServerContext, weights: State) -> State:
        return weights | {name: weights[name] - mean / self.alpha for name, mean in server.state.items()}
