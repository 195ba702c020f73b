"""The classifier's input, caught during a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fedalign.errors import RunError


class FeatureTap:
    """Keeps the input of `model`'s classifier: the last linear or convolution layer to run."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
        self._last: Any = None
        self.caught: Tensor | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """The context for one forward pass. It leaves no hook on the model."""
        self.caught = None
        hooks = [layer.register_forward_pre_hook(self._catch) for layer in self._layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        if self._last is not None:
            # A hook on every layer would slow every later pass.
            self._layers = [layer for layer in self._layers if _outputs(layer) == _outputs(self._last)]

    def features(self, logits: Tensor) -> Tensor:
        """What was caught, in float32 or wider, if that layer can have made the `logits`."""
        classes = logits.shape[-1] if logits.ndim > 1 else 1
        if self.caught is None or _outputs(self._last) != classes:
            raise RunError(
                "step.features is the input of the last linear or convolution layer to run, and this model's "
                f"{classes} logits do not come from such a layer"
            )
        return self.caught if self.caught.element_size() >= 4 else self.caught.float()

    def _catch(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._last, self.caught = layer, inputs[0] if inputs else None


def _outputs(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
