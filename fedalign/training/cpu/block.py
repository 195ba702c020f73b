"""A convolution, max pooling and ReLU as one operation that autograd can differentiate.

PyTorch does the work again wherever the kernels meet a NaN or an infinity, so that those spread as they do in
PyTorch, and wherever a second derivative is wanted.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

from fedalign.training.cpu import library

_DONE, _NOT_FINITE, _NO_MEMORY = range(3)
_LAST = torch.channels_last


def block(inputs: Tensor, weight: Tensor, bias: Tensor, pool: int) -> Tensor:
    """`in_pytorch`, computed by the C kernels. The tensors are float32 on the CPU, and `pool` is 1 or 2."""
    if torch.is_grad_enabled():
        return _Block.apply(inputs, weight, bias, pool)
    outputs, _ = _forward(inputs, weight, bias, pool, keeps_winners=False)
    return outputs


def in_pytorch(inputs: Tensor, weight: Tensor, bias: Tensor, pool: int) -> Tensor:
    """Convolve with a square kernel and no padding, take the largest of each `pool` × `pool` window, and rectify."""
    sums = conv2d(inputs, weight, bias)
    return (max_pool2d(sums, pool) if pool > 1 else sums).relu()


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, pool: int) -> Tensor:
        outputs, winners = _forward(inputs, weight, bias, pool, keeps_winners=True)
        context.save_for_backward(inputs, weight, bias, winners)
        context.pool = pool
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, winners), pool, wanted = context.saved_tensors, context.pool, context.needs_input_grad
        is_differentiated = torch.is_grad_enabled()
        if winners is not None and not is_differentiated:
            found = _backward(tensors[0], tensors[1], pool, winners, gradient, wants_inputs=wanted[0])
            if found:
                return *found, None
        with torch.enable_grad():
            outputs = in_pytorch(tensors[0], tensors[1], tensors[2], pool)
        sources = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]
        gradients = iter(torch.autograd.grad(outputs, sources, gradient, create_graph=is_differentiated))
        return tuple(next(gradients) if is_wanted else None for is_wanted in wanted)


def _forward(
    inputs: Tensor, weight: Tensor, bias: Tensor, pool: int, *, keeps_winners: bool
) -> tuple[Tensor, Tensor | None]:
    """The outputs, and for each the input pixel that its gradient goes to. No pixels if PyTorch did the work."""
    pixels, shape = _described(inputs, weight, pool)
    images, channels, height, width = inputs.shape
    units, weight_channels, side, other_side = weight.shape
    size = images, units, (height - side + 1) // pool, (width - side + 1) // pool
    if min(*size, channels) > 0 and (weight_channels, other_side, bias.shape) == (channels, side, (units,)):
        outputs = torch.empty(size, dtype=torch.float32, device="cpu", memory_format=_LAST)
        winners = torch.empty_like(outputs, dtype=torch.int32) if keeps_winners else None
        if _call("forward", shape, pixels, weight.contiguous(memory_format=_LAST), bias.contiguous(), outputs, winners):
            return outputs, winners
    return in_pytorch(inputs, weight, bias, pool), None


def _backward(
    inputs: Tensor, weight: Tensor, pool: int, winners: Tensor, gradient: Tensor, *, wants_inputs: bool
) -> tuple[Tensor | None, Tensor, Tensor] | None:
    """The gradients of the inputs, the weight and the bias, or None if a value is not finite."""
    pixels, shape = _described(inputs, weight, pool)
    weight, gradient = weight.contiguous(memory_format=_LAST), gradient.contiguous(memory_format=_LAST)
    of_inputs = torch.empty_like(inputs, memory_format=_LAST) if wants_inputs else None
    of_weight, of_bias = torch.empty_like(weight), weight.new_empty(weight.shape[0])
    is_done = _call("backward", shape, pixels, weight, winners, gradient, of_weight, of_bias, of_inputs)
    return (of_inputs, of_weight, of_bias) if is_done else None


def _described(inputs: Tensor, weight: Tensor, pool: int) -> tuple[Tensor, Any]:
    """`inputs` with each row's values together, and the C code's `Shape`. A cropped image needs no copy."""
    images, channels, height, width = inputs.shape
    if inputs.stride(3) != channels or (channels > 1 and inputs.stride(1) != 1):
        inputs = torch.empty_like(inputs, memory_format=_LAST).copy_(inputs)
    strides, (units, _, side, _) = (inputs.stride(0), inputs.stride(2)), weight.shape
    return inputs, (ctypes.c_int64 * 9)(images, height, width, channels, *strides, units, side, pool)


def _call(name: str, shape: Any, *tensors: Tensor | None) -> bool:
    """Run a kernel. Returns False if it met a value that is not finite."""
    addresses = [None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    status = getattr(library.loaded(), name)(shape, *addresses)
    if status == _NO_MEMORY:
        raise MemoryError("the C kernels could not allocate their working memory")
    return status == _DONE
