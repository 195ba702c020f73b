"""FedRep (Collins et al., arXiv 2102.07078)."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from fedalign.methods.layers import head_weights
from fedalign.training.hooks import ClientContext, LocalMethod
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class FedRep(LocalMethod):
    """Each client keeps its own classifier, the head. It trains the head alone, and then the shared body alone.

    The body trains for the round's usual steps. The head's steps come first, with a fresh optimiser and no other
    local method.

    Args:
        head_epochs: Passes over the client's data that train the head.
    """

    capturable = True
    needs = Needs()
    keeps_local = ("fedper",)

    def __init__(self, head_epochs: int = 1) -> None:
        self.head_epochs = head_epochs

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        self.head = head_weights(model, inputs, "local.name: fedrep")

    def begin(self, client: ClientContext) -> None:
        hold_body = partial(_hold, [name for name in client.weights if name not in self.head])
        steps = self.head_epochs * client.epoch_steps
        trained = client.train_copy(client.global_weights, steps, gradients=hold_body)
        client.model.load_state_dict(trained, strict=False)

    def gradients(self, step: Step) -> None:
        _hold(self.head, step)


def _hold(names: Iterable[str], step: Step) -> None:
    # The optimiser skips a weight with no gradient, where weight decay would move one with a gradient of zero.
    for name in names:
        step.gradients.pop(name, None)
