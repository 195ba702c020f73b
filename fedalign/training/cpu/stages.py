"""Group a built-in model's layers into the C kernels' blocks, and run its forward pass on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fedalign.training.cpu.block import WIDEST_VECTOR, Block

# A smaller linear layer is as fast in PyTorch, so a small MLP needs no compiler.
_LARGE_LINEAR = 1 << 17
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]


class Stage(NamedTuple):
    """One layer of a model, or the consecutive `layers` that `block` computes."""

    layers: Sequence[Any]
    block: Block | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.block and not any(map(has_hooks, self.layers)):
            return self.block(inputs, *self.weights())
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs

    def weights(self) -> list[Tensor]:
        """The layers' parameters, in order."""
        return [weight for layer in self.layers for weight in layer._parameters.values()]


def stages(model: nn.Module, kernels: str = "c") -> list[Stage]:
    """The layers of a built-in CNN, LeNet or MLP, in blocks wherever `kernels` has one."""
    layers, found = list(model._modules.values()), []
    while layers:
        length, block = _first_block(layers) if kernels == "c" else (1, None)
        found.append(Stage(layers[:length], block))
        del layers[:length]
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
        rectified += [inputs] if type(stage.layers[-1]) is nn.ReLU else []
    return inputs, rectified


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` itself has a hook, so that its call may not be left out."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules, so that no module's call may be left out."""
    return any(_GLOBAL_HOOKS)


def _first_block(layers: Sequence[Any]) -> tuple[int, Block | None]:
    """How many of `layers` the first stage takes, and its block if it is one."""
    first, kinds = layers[0], [*map(type, layers[:4]), None, None, None]
    if kinds[:2] == [nn.Linear, nn.ReLU] and first.in_features * first.out_features >= _LARGE_LINEAR:
        return 2, Block()
    if kinds[0] is not nn.Conv2d:
        return 1, None
    is_normalised = kinds[1] is nn.GroupNorm and first.out_channels % WIDEST_VECTOR == 0
    is_pooled = kinds[1 + is_normalised] is nn.MaxPool2d
    if kinds[last := 1 + is_normalised + is_pooled] is not nn.ReLU:
        return 1, None
    return last + 1, Block(2 if is_pooled else 1, layers[1].num_groups if is_normalised else 0)


def _forward(model: nn.Module, inputs: Tensor) -> Tensor:
    # A tracer, a hook or a transform must see each of PyTorch's own operations.
    is_watched = torch.overrides.has_torch_function((inputs,)) or has_global_hooks()
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_watched or is_transformed or torch.is_autocast_enabled("cpu"):
        return type(model).forward(model, inputs)
    return with_rectified(model, inputs)[0]
