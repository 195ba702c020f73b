"""The machine: its cores and devices, and how a training process is set up on it."""

import ctypes
import math
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch

from fedalign.config import Config
from fedalign.config.data import MAX_CLIENTS
from fedalign.data import Data
from fedalign.errors import InputError
from fedalign.util.cgroups import core_count
from fedalign.util.kernels import choose_kernels

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
NO_GPU_HINT = 'Under flwr run, clients get none without --federation-config "client-resources-num-gpus=1"'
_SCORED_VALUES = 1 << 22
# Without gradients, this many training batches take less memory than one takes to train.
_TRAINING_BATCHES_SCORED = 4
_HAS_FP32_PRECISION = hasattr(torch.backends.cudnn, "conv")  # since PyTorch 2.9


def resolve_device(name: str) -> torch.device:
    """The device that `engine.device = name` means in this process."""
    if name in ("auto", "cuda") and (fault := gpu_fault()):
        if name == "cuda":
            raise InputError(f'engine.device = "cuda", but {fault}')
        warnings.warn(f'Running on the CPU: {fault}. Set engine.device = "cpu" if that is meant', stacklevel=1)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and not torch.get_device_module(name).is_available():
        hint = f". {NO_GPU_HINT}" if "RAY_JOB_ID" in os.environ else ""
        raise InputError(f'engine.device = "{name}", but PyTorch finds no such device here; use "cpu" or "auto"{hint}')
    return torch.device(name)


def gpu_fault() -> str:
    """Why PyTorch cannot use this machine's NVIDIA GPU, such as an old driver. Empty if there is no fault."""
    # The count comes from the driver's management library, which answers even where CUDA cannot start.
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return ""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        return f"this machine has a GPU that PyTorch {torch.__version__} cannot use: {cause}"
    return ""


def worker_count(config: Config, device: torch.device) -> int:
    """How many worker processes train on `device`. With 0, clients train in the server's process."""
    if config.engine.workers != "auto":
        return config.engine.workers
    if device.type != "cpu":
        count = torch.get_device_module(device).device_count()
        # One GPU trains in the server's process, where no weights have to leave it.
        return 0 if device.type == "cuda" and count == 1 and not config.strategy.has_timeout else count
    # More workers than a round has clients would only help with scoring.
    split = config.partition
    clients = (split.max_clients or MAX_CLIENTS) if split.name == "natural" else split.clients
    return min(core_count(), max(4, round(clients * config.strategy.fraction)))


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run PyTorch on one thread. Rounding depends on the thread count, so all that affects results runs so."""
    threads = torch.get_num_threads()
    if threads != 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads != 1:
            torch.set_num_threads(threads)


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch off TF32, which by default rounds a convolution's inputs to 10 bits on NVIDIA GPUs since Ampere."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    newer = (cudnn.conv, cudnn.rnn, matmul) if _HAS_FP32_PRECISION else ()
    before = _allows_tf32("conv"), _allows_tf32("matmul"), [kernels.fp32_precision for kernels in newer]

    def choose(convolutions: bool, products: bool, precisions: list[str]) -> None:
        # PyTorch refuses to read its older and its newer switches while they disagree.
        cudnn.allow_tf32, matmul.allow_tf32 = convolutions, products
        for kernels, precision in zip(newer, precisions, strict=True):
            kernels.fp32_precision = precision

    try:
        choose(False, False, ["ieee"] * len(newer))
        yield
    finally:
        choose(*before)


def _allows_tf32(kernels: Literal["conv", "matmul"]) -> bool:
    backends: Any = torch.backends
    if _HAS_FP32_PRECISION:
        return (backends.cudnn.conv if kernels == "conv" else backends.cuda.matmul).fp32_precision == "tf32"
    return (backends.cudnn if kernels == "conv" else backends.cuda.matmul).allow_tf32


def prepare_process(device: torch.device, *, deterministic: bool = True) -> None:
    """Set this process up to train on `device`, with `deterministic` kernels or with the fastest."""
    # glibc hands each step's activations back to the kernel, and the next step faults them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    if device.type == "cuda":
        choose_kernels(deterministic=deterministic)


def scoring_batch_size(config: Config, data: Data, device: torch.device, *, on_cpu: int) -> int:
    """How many examples to score at once. An accelerator gets enough to hide the cost of launching kernels."""
    if device.type == "cpu":
        return on_cpu
    sure_to_fit = _TRAINING_BATCHES_SCORED * config.client.batch_size
    if data.tokens:
        # A token is one number as an input and thousands inside the model, so a text's size says nothing.
        return sure_to_fit
    return max(min(32, sure_to_fit), min(1_250, _SCORED_VALUES // math.prod(data.input_shape)))


def convolution_precision(device: torch.device, precision: str) -> str:
    """What training's convolutions really compute in on `device`, when `engine.precision` is `precision`."""
    # The GPUs that have TF32 are those with bfloat16 in hardware.
    has_tf32 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "tf32" if has_tf32 and _allows_tf32("conv") and precision == "float32" else precision


def describe(device: torch.device) -> dict[str, Any]:
    """Describe this machine for a run's summary. Its GPUs are listed only if `device` is CUDA."""
    cpu = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    return {"cpu": cpu, "cores": core_count(), "system": platform.system(), "device": device.type, "gpus": gpus}
