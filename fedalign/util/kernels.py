"""PyTorch's process-wide choices of CUDA kernel, changed for a while and then put back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn")


def choose_kernels(*, deterministic: bool) -> None:
    """From now on use kernels whose results repeat, or else the fastest."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, not deterministic
    # This reaches PyTorch's own kernels, such as an embedding's gradient, and warns of any that cannot repeat.
    torch.set_deterministic_debug_mode("warn" if deterministic else "default")
    # That mode would also fill every new tensor, a kernel launch each.
    _memory().fill_uninitialized_memory = False
    # The fused attention kernels add up their gradients in no fixed order.
    for kernel in _ATTENTION_KERNELS:
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(not deterministic)


@contextmanager
def restoring_kernels() -> Iterator[None]:
    """On leaving, undo any `choose_kernels`, so that the caller's own code runs as it did."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    mode, fills = torch.get_deterministic_debug_mode(), _memory().fill_uninitialized_memory
    attention = {kernel: getattr(cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS}
    try:
        with _cudnn("deterministic", cudnn.deterministic), _cudnn("benchmark", cudnn.benchmark):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        _memory().fill_uninitialized_memory = fills
        for kernel, enabled in attention.items():
            getattr(cuda, f"enable_{kernel}_sdp")(enabled)


def without_benchmarking() -> AbstractContextManager[None]:
    """Stop cuDNN from timing further kernels, which would stall every stream. It keeps those already chosen."""
    return _cudnn("benchmark", False)


def without_cudnn_rnn(model: nn.Module) -> AbstractContextManager[None]:
    """Switch cuDNN off if `model` has a recurrent layer.

    cuDNN's RNNs move their weights to new storage, have no backward pass in evaluation mode, share one dropout state
    across streams, and take bfloat16 autocast to mean float16.
    """
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return _cudnn("enabled", False) if is_recurrent else nullcontext()


@contextmanager
def _cudnn(switch: str, value: bool) -> Iterator[None]:
    # `cudnn.flags` would also reset every switch that it is not given.
    before = getattr(torch.backends.cudnn, switch)
    setattr(torch.backends.cudnn, switch, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, switch, before)


def _memory() -> Any:
    return torch.utils.deterministic
