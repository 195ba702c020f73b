"""The L2 regulariser."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedalign.masks import check_layers, select_layers
from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class L2(LocalMethod):
    """Adds λ·‖θ‖² to the local loss.

    Args:
        strength: λ.
        layers: Penalise only these layers or parameters, by name or `*` pattern. Empty: all.
        gains: If false, leave out the gains of normalisation layers.
    """

    capturable = True
    needs = Needs(private=True)

    def __init__(self, strength: float = 1e-3, layers: Sequence[str] = (), gains: bool = True) -> None:
        self.strength, self.layers, self.gains = strength, [layers] if isinstance(layers, str) else layers, gains

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        check_layers([name for name, weight in model.named_parameters() if weight.requires_grad], self.layers, "layers")

    def begin(self, client: ClientContext) -> State:
        # Only the names matter; matching patterns at every step would be slow.
        return {name: client.weights[name].new_empty(0) for name in self._penalised(client)}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            if name in step.context:
                gradient.add_(step.weights[name], alpha=2 * self.strength)

    def _penalised(self, client: ClientContext) -> list[str]:
        norms = [] if self.gains else [layer for layer in client.model.modules() if isinstance(layer, _NORMS)]
        gains = {id(layer.weight) for layer in norms}
        return [name for name in select_layers(client.weights, self.layers) if id(client.weights[name]) not in gains]
