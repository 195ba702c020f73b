"""Find the weights of a model's hidden layers, and of its classifier."""

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.models.head import head_modules
from fedalign.neurons.watching import in_mode

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def hidden_weights(model: nn.Module, inputs: Tensor) -> list[str]:
    """The trainable weights of the linear and convolution layers that `inputs` pass through, but for the last."""
    called: list[Tensor] = []
    layers = [layer for layer in model.modules() if isinstance(layer, _LAYERS)]
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.append(layer.weight)) for layer in layers]
    with torch.no_grad(), in_mode(model, training=False):
        model(inputs)
    for hook in hooks:
        hook.remove()
    hidden = {id(weight) for weight in called if weight is not called[-1]}
    return [name for name, weight in model.named_parameters() if id(weight) in hidden and weight.requires_grad]


def head_weights(model: nn.Module, inputs: Tensor, who: str) -> list[str]:
    """The trainable parameters of the classifier. `who` needs both those and others, and is named if either lacks."""
    head = {id(weight) for name in head_modules(model, inputs) for weight in model.get_submodule(name).parameters()}
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    names = [name for name, weight in trainable.items() if id(weight) in head]
    if len(names) in (0, len(trainable)):
        lacking = "nothing but its classifier" if names else "no classifier that is a linear or convolution layer"
        raise InputError(f"{who} trains a classifier and a body in different ways, and the model trains {lacking}")
    return names
