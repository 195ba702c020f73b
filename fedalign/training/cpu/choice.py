"""Decide which kernels train a model, and check the C kernels against autograd before they do."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import nn

from fedalign.config import Config
from fedalign.errors import InputError, RunError
from fedalign.training import streams
from fedalign.training.cpu import library
from fedalign.training.cpu.block import Block
from fedalign.training.cpu.stages import has_global_hooks, stages
from fedalign.training.needs import method_class

MODELS = ("cnn", "lenet", "mlp")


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
    model = make_model()
    found = stages(model) if type(model) is nn.Sequential else []
    if not any(stage.block for stage in found):
        return "pytorch"
    if (fault := library.fault()) and settled:
        raise InputError(
            f"this run trains on the C kernels, which cannot be built on this machine: {fault}. PyTorch's kernels "
            'round differently, so only a new run can use them, with engine.kernels = "pytorch"'
        )
    if fault:
        return "pytorch"
    # A batch of no examples gives each stage's shape, and draws no dropout.
    inputs = torch.empty(0, *input_shape)
    for stage in found:
        if stage.block:
            _check(stage.block, tuple(inputs.shape[2:]), tuple(stage.weights()[0].shape))
        with torch.no_grad():
            inputs = stage(inputs)
    return "c"


def _allows_c(config: Config) -> bool:
    engine, model = config.engine, config.model
    if engine.kernels != "auto" or engine.precision != "float32" or model.name not in MODELS or model.lora_rank:
        return False
    on_cpu = engine.device == "cpu" or (engine.device == "auto" and not torch.cuda.is_available())
    if not on_cpu or streams.can_capture(torch.device("cpu")) or has_global_hooks():
        return False
    # A factory declares no needs, so its method may do anything to the model.
    needs = [getattr(method_class(name), "needs", None) for name in config.methods]
    return all(need and not need.edits_model for need in needs)


@cache
def _check(block: Block, sides: tuple[int, ...], weight_shape: tuple[int, ...]) -> None:
    """Raise RunError unless `block` gives autograd's outputs and gradients on a layer of this shape.

    The values are small whole numbers, which often tie. Their sums are exact in any order, so only a normalisation
    leaves room for rounding. A very large layer is cut down, and keeps its remainders.
    """
    units, channels = (min(count, 256 + count % 32) for count in weight_shape[:2])
    inputs = 3, channels, *(min(side, 40 + side % 2) for side in sides)
    shapes = [inputs, (units, channels, *weight_shape[2:]), *[(units,)] * (3 if block.groups else 1)]
    results = []
    for function, dtype in (block, torch.float32), (block.in_pytorch, torch.float64):
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randint(-2, 3, shape, generator=generator).to(dtype) for shape in shapes]
        if block.groups:
            # A shift off zero, so that rounding cannot decide whether a unit at its group's mean fires.
            tensors[-1] += 0.3137
        tensors = [one.requires_grad_() for one in tensors]
        with torch.enable_grad():
            outputs = function(*tensors)
            total = (outputs * torch.randint(-2, 3, outputs.shape, generator=generator)).sum()
        results.append([outputs.detach(), *torch.autograd.grad(total, tensors)])
    for found, expected in zip(*results, strict=True):
        if not (found - expected).abs().max() <= (1e-3 * expected.abs().max() if block.groups else 0):
            raise RunError(
                f"the C kernels for {library.instructions()} disagree with autograd on a layer whose weight has the "
                f'shape {weight_shape}. Please report this, and meanwhile set engine.kernels = "pytorch"'
            )
