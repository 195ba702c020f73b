"""Model-contrastive learning, MOON (Li et al., arXiv 2103.16257)."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs
from fedalign.training.objectives import by_position
from fedalign.training.step import Step


class Moon(LocalMethod):
    """Pulls the classifier's input towards the global model's features, and away from the client's last model's.

    With g and p the cosines to those two, it adds −μ·log(e^(g/T) / (e^(g/T) + e^(p/T))) to the loss. In a client's
    first round its last model is the global one, so the term is constant.

    Unlike the paper it adds no projection head. Both other models run in evaluation mode, at the cost of two forward
    passes. The server keeps each client's last model, which no reset changes.

    Args:
        mu: μ. With 0 it does nothing.
        temperature: T.
    """

    capturable = True
    needs = Needs(features=True, private=True)
    keeps_models = True

    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        self.mu, self.temperature = mu, temperature

    def begin(self, client: ClientContext) -> State:
        return client.global_weights | client.state

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        with torch.no_grad():
            others = [
                step.forward(weights=one, training=False, features=True) for one in (step.global_weights, step.context)
            ]
        # With a target at each position of a text, each position is an example.
        axis = 2 if by_position(step.logits, step.labels) else 1
        to_global, to_last = (cosine_similarity(step.features.flatten(axis), one.flatten(axis), axis) for one in others)
        terms = softplus((to_last - to_global) / self.temperature)
        counted = step.labels >= 0 if axis == 2 else torch.ones_like(terms)
        return loss + self.mu * (terms * counted).sum() / counted.sum()

    def end(self, client: ClientContext) -> State:
        return {name: tensor for name, tensor in client.model.state_dict().items() if name in client.global_weights}
