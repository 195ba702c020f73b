"""L2 Init (Kumar et al., arXiv 2308.11958)."""

from fedalign.methods.l2 import L2
from fedalign.training.hooks import ClientContext, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class L2Init(L2):
    """Adds λ·‖θ − θ⁰‖² to the local loss, for the run's first weights θ⁰. Its arguments are `L2`'s."""

    needs = Needs(private=True)
    needs_initial_weights = True

    def begin(self, client: ClientContext) -> State:
        return {name: client.initial_weights[name] for name in self._penalised(client)}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            if name in step.context:
                gradient.add_(step.weights[name] - step.context[name], alpha=2 * self.strength)
