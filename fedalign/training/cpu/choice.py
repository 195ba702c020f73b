"""Decide which kernels train a model, and check the C kernels against autograd before they do."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import nn

from fedalign.config import Config
from fedalign.errors import InputError, RunError
from fedalign.training import streams
from fedalign.training.cpu import library
from fedalign.training.cpu.block import block, in_pytorch
from fedalign.training.cpu.models import stages
from fedalign.training.dense import has_global_hooks
from fedalign.training.needs import method_class

_MODELS = ("cnn", "lenet")


def kernels_for(
    config: Config, make_model: Callable[[], nn.Module], input_shape: Sequence[int], settled: str | None = None
) -> str:
    """Which kernels train a run's model in this process: "c" or "pytorch".

    Args:
        config: The run's settings.
        make_model: Gives the model. It is called only if the settings allow the C kernels.
        input_shape: The shape of one input.
        settled: The kernels that the run has already settled on, if it has. A CPU must then use those.

    Raises:
        InputError: The run has settled on the C kernels, and this machine cannot build them.
        RunError: The C kernels disagree with autograd.
    """
    if settled == "pytorch" or not _allows_c(config):
        return "pytorch"
    found = stages(make_model())
    if not any(stage.pool for stage in found):
        return "pytorch"
    if (fault := library.fault()) and settled:
        raise InputError(
            f"this run trains on the C kernels, which cannot be built on this machine: {fault}. PyTorch's kernels "
            'round differently, so only a new run can use them, with engine.kernels = "pytorch"'
        )
    if fault:
        return "pytorch"
    sides = tuple(input_shape[1:])
    for stage in found:
        first = stage.layers[0]
        if stage.pool and isinstance(first, nn.Conv2d):
            check(sides, tuple(first.weight.shape), stage.pool)
            sides = tuple((side - first.kernel_size[0] + 1) // stage.pool for side in sides)
        elif stage is found[0]:
            # The CNN first crops the pixels that never reach its output.
            sides = tuple(stage(torch.empty(0, *input_shape)).shape[2:])
    return "c"


@cache
def check(sides: tuple[int, ...], weight_shape: tuple[int, ...], pool: int) -> None:
    """Raise RunError unless a block of this shape gives autograd's outputs and gradients.

    The values are small whole numbers. Their sums are exact in any order and often tie, so the results must be equal.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = (3, weight_shape[1], *sides), weight_shape, weight_shape[:1]
    values = [torch.randint(-2, 3, shape, generator=generator) for shape in shapes]
    results = []
    for function, dtype in (block, torch.float32), (in_pytorch, torch.float64):
        with torch.enable_grad():
            tensors = [one.to(dtype).requires_grad_() for one in values]
            outputs = function(tensors[0], tensors[1], tensors[2], pool)
            weights = torch.randint(-2, 3, outputs.shape, generator=generator.manual_seed(1))
            results.append([outputs, *torch.autograd.grad((outputs * weights).sum(), tensors)])
    for name, found, expected in zip(("outputs", "inputs", "weights", "biases"), *results, strict=True):
        if not torch.equal(found.double(), expected):
            raise RunError(
                f"the C kernels for {library.instructions()} disagree with autograd on the {name} of a layer of shape "
                f'{weight_shape}. Please report this, and meanwhile set engine.kernels = "pytorch"'
            )


def _allows_c(config: Config) -> bool:
    engine = config.engine
    if engine.kernels != "auto" or engine.precision != "float32" or config.model.name not in _MODELS:
        return False
    if config.model.activation != "relu":
        return False
    on_cpu = engine.device == "cpu" or (engine.device == "auto" and not torch.cuda.is_available())
    if not on_cpu or streams.can_capture(torch.device("cpu")) or has_global_hooks() or config.model.lora_rank:
        return False
    # A factory declares no needs, so its method may do anything to the model.
    needs = [getattr(method_class(name), "needs", None) for name in config.methods]
    return all(need and not need.edits_model for need in needs)
