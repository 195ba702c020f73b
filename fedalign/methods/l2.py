"""The L2 regulariser."""

from collections.abc import Sequence

from fedalign.masks import select_layers
from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.step import Step


class L2(LocalMethod):
    """Adds λ·‖θ‖² to the local loss.

    Args:
        strength: λ.
        layers: Penalise only these layers or parameters, by name or `*` pattern. Empty: all.
    """

    capturable = True

    def __init__(self, strength: float = 1e-3, layers: Sequence[str] = ()) -> None:
        self.strength, self.layers = strength, [layers] if isinstance(layers, str) else layers

    def begin(self, client: ClientContext) -> State:
        # Only the names matter; matching patterns at every step would be slow.
        return {name: client.weights[name].new_empty(0) for name in select_layers(client.weights, self.layers)}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            if name in step.context:
                gradient.add_(step.weights[name], alpha=2 * self.strength)
