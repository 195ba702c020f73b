"""Run a built-in model's forward pass with each convolution, pooling and ReLU as one block."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fedalign.training.cpu.block import block
from fedalign.training.dense import has_global_hooks


class Stage(NamedTuple):
    """Consecutive `layers` of a model. With a `pool`, the side of their pooling window, they are a block."""

    layers: list[nn.Module]
    pool: int = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        first = self.layers[0]
        if self.pool and isinstance(first, nn.Conv2d) and first.bias is not None and self._takes(inputs, first.weight):
            return block(inputs, first.weight, first.bias, self.pool)
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs

    def _takes(self, inputs: Tensor, weight: Tensor) -> bool:
        is_plain = inputs.ndim == 4 and inputs.dtype == weight.dtype == torch.float32 and inputs.is_cpu
        return is_plain and not any(map(_has_hooks, self.layers))


def stages(model: nn.Module) -> list[Stage]:
    """The layers of a built-in CNN, LeNet or MLP, grouped into blocks where they can be."""
    layers, found = list(model.children()), []
    while layers:
        match layers:
            case [nn.Conv2d(stride=(1, 1), padding=(0, 0)), nn.MaxPool2d(kernel_size=2), nn.ReLU(), *_]:
                found.append(Stage(layers[:3], pool=2))
            case [nn.Conv2d(stride=(1, 1), padding=(0, 0)), nn.ReLU(), *_]:
                found.append(Stage(layers[:2], pool=1))
            case _:
                found.append(Stage(layers[:1]))
        del layers[: len(found[-1].layers)]
    return found


@contextmanager
def using(kernels: str, model: nn.Module) -> Iterator[None]:
    """Within this context, calling `model` runs on `kernels`, a result of `kernels_for`."""
    if kernels == "pytorch" or "forward" in vars(model):
        yield
        return
    vars(model)["forward"] = MethodType(_forward, model)
    try:
        yield
    finally:
        del vars(model)["forward"]


def with_rectified(model: nn.Module, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output of `model` on the C kernels, and each ReLU's output."""
    rectified = []
    for stage in stages(model):
        inputs = stage(inputs)
        rectified += [inputs] if isinstance(stage.layers[-1], nn.ReLU) else []
    return inputs, rectified


def _forward(model: nn.Module, inputs: Tensor) -> Tensor:
    # A tracer, a hook or a transform must see each of PyTorch's own operations.
    is_watched = torch.overrides.has_torch_function((inputs,)) or has_global_hooks()
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_watched or is_transformed or torch.is_autocast_enabled("cpu"):
        return type(model).forward(model, inputs)
    return with_rectified(model, inputs)[0]


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
