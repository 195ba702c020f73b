"""A convolution or a linear layer, any GroupNorm and max pooling, and ReLU, as one operation on the C kernels.

PyTorch does the work again wherever the kernels meet a NaN or an infinity, so that those spread as they do in
PyTorch, and wherever a second derivative is wanted.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedalign.training.cpu import library

_DONE, _NOT_FINITE, _NO_MEMORY = range(3)
_LAST = torch.channels_last
WIDEST_VECTOR = 16
"""With GroupNorm, the C kernels need the units to be a multiple of this."""


@dataclass(frozen=True)
class Block:
    """The operation. Its `tensors` are the inputs, the weight and the bias, and then any GroupNorm's weight and bias.

    They are float32, on the CPU. A convolution has a square kernel, a stride of 1 and no padding.

    Attributes:
        pool: The side of the pooling window: 2, or 1 for no pooling.
        groups: GroupNorm's groups, or 0 for no normalisation.
    """

    pool: int = 1
    groups: int = 0

    def __call__(self, *tensors: Tensor) -> Tensor:
        """The outputs, which autograd can differentiate."""
        if torch.is_grad_enabled():
            return _Differentiable.apply(self, *tensors)
        return self.forward(tensors, trains=False)[0]

    def in_pytorch(self, inputs: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor) -> Tensor:
        """The outputs, from PyTorch's kernels."""
        sums = (functional.linear if weight.ndim == 2 else functional.conv2d)(inputs, weight, bias)
        sums = functional.group_norm(sums, self.groups, affine[0], affine[1]) if self.groups else sums
        return (functional.max_pool2d(sums, self.pool) if self.pool > 1 else sums).relu()

    def forward(self, tensors: Sequence[Tensor], *, trains: bool = True) -> tuple[Tensor, list[Any]]:
        """The outputs and, if it `trains`, what `backward` needs. That is nothing where PyTorch did the work."""
        if self._fits(tensors):
            shape, laid_out = self._described(tensors)
            images, height, width, _, _, _, units, side, pool, _ = shape
            sides = (height - side + 1, width - side + 1) if tensors[1].ndim == 4 else ()
            outputs = _empty(images, units, *(length // pool for length in sides))
            kept = [torch.empty_like(outputs, dtype=torch.int32) if trains else None]
            kept += [_empty(images, units, *sides), _empty(images, units)] if self.groups else []
            if _run("forward_normalised" if self.groups else "forward", shape, *laid_out, outputs, *kept):
                return outputs, kept
        return self.in_pytorch(*tensors), []

    def backward(
        self, tensors: Sequence[Tensor], kept: Sequence[Tensor], gradient: Tensor, *, wants_inputs: bool
    ) -> list[Tensor | None]:
        """The gradient of each of `tensors`, from the outputs' `gradient`. With grad mode on, they have a graph."""
        has_graph = torch.is_grad_enabled()
        if kept and not has_graph:
            shape, (inputs, weight, bias, *affine) = self._described(tensors)
            of_inputs = _empty(*inputs.shape) if wants_inputs else None
            of_weights = [torch.empty_like(one) for one in (weight, bias, *affine)]
            read = inputs, weight, *affine[:1], *kept, _laid_out(gradient)
            if _run("backward_normalised" if self.groups else "backward", shape, *read, *of_weights, of_inputs):
                return [of_inputs, *of_weights]
        with torch.enable_grad():
            sources = [one if has_graph and one.requires_grad else one.detach().requires_grad_() for one in tensors]
            found = torch.autograd.grad(self.in_pytorch(*sources), sources, gradient, create_graph=has_graph)
        return list(found)

    def _fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the C kernels can read `tensors`. If not, PyTorch does the work or says what is wrong."""
        inputs, weight, *per_unit = tensors
        (units, channels, *kernel), shape = weight.shape, inputs.shape
        return (
            all(one.dtype == torch.float32 and one.is_cpu for one in tensors)
            and inputs.ndim == weight.ndim
            and shape[1] == channels
            and min(shape[0], units, channels) > 0
            and all(one.shape == (units,) for one in per_unit)
            and (not kernel or (kernel[0] == kernel[1] and min(shape[2:]) - kernel[0] + 1 >= self.pool))
            and not (self.groups and (units % WIDEST_VECTOR or units % self.groups))
        )

    def _described(self, tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], list[Tensor]]:
        """The C code's `Shape`, and `tensors` laid out as it reads them. A cropped image needs no copy."""
        inputs, *weights = tensors
        images, channels, *sides = inputs.shape
        strides = inputs.stride()
        if strides[1] != 1 or (sides and strides[3] != channels):
            inputs = _empty(*inputs.shape).copy_(inputs)
            strides = inputs.stride()
        row_stride, side = (strides[2], weights[0].shape[2]) if sides else (channels, 1)
        shape = images, *(sides or (1, 1)), channels, strides[0], row_stride, len(weights[0]), side
        return (*shape, self.pool, self.groups), [inputs, *map(_laid_out, weights)]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: Block, *tensors: Tensor) -> Tensor:
        outputs, kept = block.forward(tensors)
        context.save_for_backward(*tensors, *kept)
        context.block, context.count = block, len(tensors)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, wants_inputs = context.saved_tensors, context.count, context.needs_input_grad[1]
        return None, *context.block.backward(saved[:count], saved[count:], gradient, wants_inputs=wants_inputs)


def _empty(*size: int) -> Tensor:
    layout = _LAST if len(size) == 4 else torch.contiguous_format
    return torch.empty(size, dtype=torch.float32, device="cpu", memory_format=layout)


def _laid_out(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=_LAST) if tensor.ndim == 4 else tensor.contiguous()


def _run(kernel: str, shape: tuple[int, ...], *tensors: Tensor | None) -> bool:
    """Call a function of the C code. Returns False if it met a value that is not finite."""
    addresses = [None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    status = getattr(library.loaded(), kernel)((ctypes.c_int64 * len(shape))(*shape), *addresses)
    if status == _NO_MEMORY:
        raise MemoryError("the C kernels could not allocate their working memory")
    return status == _DONE
