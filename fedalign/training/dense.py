"""Backpropagation written out for a plain ReLU MLP.

On a small MLP, building and walking autograd's graph takes half of a step. These are the kernels that autograd would
call, in its order, so the gradients are the same bytes. `Step` uses them only where no hook needs autograd.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules, so that no module's call may be left out."""
    return any(_GLOBAL_HOOKS)


class DenseBackprop:
    """Computes the gradients of `model`, a flatten followed by linear layers with ReLUs between them."""

    def __init__(self, model: nn.Module, kernels: str = "pytorch") -> None:
        self._kernels = kernels
        self._layers = [(layer.weight, layer.bias) for layer in model.children() if isinstance(layer, nn.Linear)]
        self._gradients = [(torch.empty_like(weight), torch.empty_like(bias)) for weight, bias in self._layers]

    @staticmethod
    def fits(model: nn.Module) -> bool:
        """Whether `model` has that form. Ask only of a built-in model: a user's may have hooks or tied weights."""
        kinds = [type(layer) for layer in model.children()]
        is_plain = kinds == [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1), nn.Linear]
        return is_plain and not has_global_hooks()

    def __call__(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Set each weight's `grad` for the mean cross-entropy. Returns the logits and each ReLU's output.

        Call it under `torch.no_grad()`.
        """
        activations = [inputs.flatten(1)]
        for weight, bias in self._layers[:-1]:
            activations.append(linear(activations[-1], weight, bias).relu_())
        logits = linear(activations[-1], *self._layers[-1])

        gradient = torch.zeros_like(logits).scatter_(1, labels[:, None], -1 / labels.shape[0])
        gradient = torch.ops.aten._log_softmax_backward_data.default(gradient, logits.log_softmax(1), 1, logits.dtype)
        for index in reversed(range(len(self._layers))):
            (weight, bias), (weight_gradient, bias_gradient) = self._layers[index], self._gradients[index]
            weight.grad = torch.mm(gradient.t(), activations[index], out=weight_gradient)
            bias.grad = torch.sum(gradient, 0, out=bias_gradient)
            if index:
                gradient = torch.ops.aten.threshold_backward.default(gradient.mm(weight), activations[index], 0)
        return logits, activations[1:]
