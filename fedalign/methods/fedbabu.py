"""FedBABU (Oh et al., arXiv 2106.06042), and the fine-tuning that is its control."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedalign.methods.layers import head_weights
from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs


class FineTune(LocalMethod):
    """Each client fine-tunes a copy of the whole global model before it is scored. Training does not change.

    Fine-tuning has a fresh optimiser, no mask and no other local method.

    Args:
        epochs: Passes over the client's training data.
        lr: The learning rate. By default it is `client.lr`, before any schedule.
    """

    capturable = True
    needs = Needs()

    def __init__(self, epochs: int = 5, lr: float | None = None) -> None:
        self.epochs, self.lr = epochs, lr

    def personalise(self, client: ClientContext) -> State:
        return client.train_copy(client.global_weights, self.epochs * client.epoch_steps, lr=self.lr)


class FedBABU(FineTune):
    """`FineTune`, on a global model whose classifier keeps its first weights in every round, and is never uploaded.

    `epochs` and `lr` are as in `FineTune`.
    """

    needs = Needs()

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        self.head = head_weights(model, inputs, "local.name: fedbabu")

    def frozen_weights(self, server_round: int | None) -> Sequence[str]:
        return self.head
