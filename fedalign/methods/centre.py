"""Centred weights (Yong et al., arXiv 2004.01461; the zero-mean half of FedWSQ's standardisation)."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.methods.layers import hidden_weights
from fedalign.training.hooks import LocalMethod, ServerContext, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class Centre(LocalMethod):
    """Makes each hidden unit's incoming weights sum to zero at the start, and their gradients at every step.

    It acts on the linear and convolution layers but for the last that the forward pass calls, and not on biases or
    normalisation. Under a mask only the free entries move, so the means are taken over those. Of a LoRA
    adapter B·A it centres A, which centres the product; centring B as well would cost a rank. Adam, a reset, or weight
    decay under a mask can move a unit's sum off zero again.

    Args:
        weights: Whether to centre the first weights. By default those drawn at random are centred, and no others.
        exclude: Layers to leave alone, by name or `*` pattern.
    """

    capturable = True
    needs = Needs(private=True)
    loaded: Collection[str] = ()
    """The weights that were not drawn at random. A run fills this in."""

    def __init__(self, weights: bool | None = None, exclude: Sequence[str] = ()) -> None:
        self.weights, self.exclude = weights, [exclude] if isinstance(exclude, str) else exclude

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        weights = dict(model.named_parameters())
        check_layers(list(weights), self.exclude, "local.centre.exclude")
        excluded = select_layers(weights, self.exclude) if self.exclude else []
        # A unit with a single input would be left with none.
        names = [one for one in hidden_weights(model, inputs) if weights[one][0].numel() > 1 and ".lora_B." not in one]
        if not names:
            raise InputError(
                "local.name: centre acts on hidden linear and convolution layers, and the model trains none"
            )
        self.names = [name for name in names if name not in excluded]

    def prepare(self, server: ServerContext, weights: State) -> State:
        names = [name for name in self.names if self.weights or (self.weights is None and name not in self.loaded)]
        if names and not server.state:
            server.state["centred"] = torch.ones(())
            for name in names:
                _centre(weights[name], ~server.frozen[name] if name in server.frozen else None, whole=True)
        return weights

    def gradients(self, step: Step) -> None:
        for name in self.names:
            if name in step.gradients:
                _centre(step.gradients[name], step.free.get(name))


def _centre(tensor: Tensor, free: Tensor | None, *, whole: bool = False) -> None:
    """Shift each unit's `free` entries so that they sum to zero, or with `whole` so that all of its entries do."""
    incoming = tuple(range(1, tensor.dim()))
    if free is None:
        tensor.sub_(tensor.mean(incoming, keepdim=True))
    else:
        free = free.to(tensor.dtype)
        total = (tensor if whole else tensor * free).sum(incoming, keepdim=True)
        tensor.addcmul_(free, total / free.sum(incoming, keepdim=True).clamp_(min=1), value=-1)
