"""Ditto (Li et al., arXiv 2012.04221)."""

from fedalign.methods.fedprox import FedProx
from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs


class Ditto(LocalMethod):
    """Each client also trains a model v of its own, with λ·(v − w) added to the gradient, for w as it was received.

    The global model is the same as without Ditto. v starts from the run's first weights. It takes as many steps as
    the client takes for the global model, on the same batches and under the same mask, but with a fresh optimiser and
    no other local method. A client that has not trained yet is scored with the global model.

    Args:
        strength: λ. With 0, each client's own model trains alone.
    """

    capturable = True
    needs = Needs()
    needs_initial_weights = True
    keeps_models = True

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = strength

    def end(self, client: ClientContext) -> State:
        # In round 1 a client may have drawn first weights of its own.
        own = client.state or (client.global_weights if client.round == 1 else client.initial_weights)
        return client.train_copy(own, client.steps, gradients=FedProx(self.strength).gradients)

    def personalise(self, client: ClientContext) -> State:
        return client.state or client.global_weights
