"""Backpropagation written out for the built-in MLP, and on the C kernels for the CNN and LeNet too.

On a small model or batch, building and walking autograd's graph takes up to half of a step. These are the kernels that
autograd would call, in its order, so the gradients are the same bytes. `Step` uses them where no hook needs autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedalign.config import Config
from fedalign.training.cpu.choice import MODELS
from fedalign.training.cpu.stages import Stage, has_global_hooks, has_hooks, stages
from fedalign.training.objectives import Objective, objective_of


class Backprop:
    """Computes the gradients of a `model` that `fits`."""

    def __init__(self, model: nn.Module, kernels: str = "pytorch") -> None:
        found = stages(model, kernels)
        first = _first_trained(found)
        self._model, self._layers, self._weights = model, dict(model._modules), list(model.parameters())
        self._reshapes = [stage.layers[0].forward for stage in found[:first]]
        self._stages = [(type(stage.layers[0]), stage.block, stage.weights()) for stage in found[first:]]

    @staticmethod
    def fits(model: nn.Module, kernels: str = "pytorch") -> bool:
        """Whether each layer's gradient is written out. Ask only of a built-in model: another may have tied weights."""
        found = stages(model, kernels)
        first = _first_trained(found)
        known = (nn.Linear, nn.ReLU, nn.Flatten)
        return all(stage.block or type(stage.layers[0]) in known for stage in found[first:]) and not has_global_hooks()

    def still_fits(self) -> bool:
        """False while the model has a hook, a frozen weight or a replaced layer, which only autograd would obey."""
        return (
            self._model._modules == self._layers
            and not (has_global_hooks() or has_hooks(self._model) or any(map(has_hooks, self._model.children())))
            and all(map(_is_plain, self._weights))
        )

    def __call__(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Set each weight's `grad` for the mean cross-entropy. Returns the logits and each ReLU's output.

        Call it under `torch.no_grad()`.
        """
        for reshape in self._reshapes:
            inputs = reshape(inputs)
        values, rectified = inputs, []
        trail: list[tuple[Tensor, Any]] = []
        for kind, block, weights in self._stages:
            inputs, kept = values, None
            if block:
                values, kept = block.forward([inputs, *weights])
            elif kind is nn.Linear:
                values = linear(inputs, *weights)
            else:
                values = inputs.relu_() if kind is nn.ReLU else inputs.flatten(1)
            trail.append((inputs, kept))
            if block or kind is nn.ReLU:
                rectified.append(values)

        gradient: Any = torch.zeros_like(values).scatter_(1, labels[:, None], -1 / labels.shape[0])
        gradient = torch.ops.aten._log_softmax_backward_data.default(gradient, values.log_softmax(1), 1, values.dtype)
        for kind, block, weights in reversed(self._stages):
            inputs, kept = trail.pop()
            if block:
                gradient, *found = block.backward([inputs, *weights], kept, gradient, wants_inputs=bool(trail))
                for weight, own in zip(weights, found, strict=True):
                    # The fused optimisers take a gradient to be laid out as its weight is.
                    weight.grad = own if own.stride() == weight.stride() else torch.empty_like(weight).copy_(own)
            elif kind is nn.Linear:
                weights[0].grad, weights[1].grad = gradient.t().mm(inputs), gradient.sum(0)
                gradient = gradient.mm(weights[0]) if trail else None
            elif kind is nn.ReLU:
                gradient = torch.ops.aten.threshold_backward.default(gradient, inputs, 0)
            else:
                gradient = gradient.view(inputs.shape)
        return values, rectified


def backprop_for(config: Config, model: nn.Module, kernels: str) -> Backprop | None:
    """The written-out backpropagation of a run's `model` on `kernels`, or None if the model needs autograd."""
    suits = config.model.name in MODELS and config.engine.precision == "float32" and type(model) is nn.Sequential
    suits = suits and next(model.parameters()).is_cpu and type(objective_of(model)) is Objective
    return Backprop(model, kernels) if suits and Backprop.fits(model, kernels) else None


def _is_plain(weight: Tensor) -> bool:
    return weight.requires_grad and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _first_trained(found: Sequence[Stage]) -> int:
    """The index of the first stage with a parameter at any depth. A LoRA layer keeps all of its own in children."""
    return next(index for index, stage in enumerate(found) if list(stage.layers[0].parameters()))
