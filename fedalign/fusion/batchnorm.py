"""Re-estimate BatchNorm's statistics, which are wrong for a mixture of models."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedalign.errors import InputError
from fedalign.fusion.scoring import Batch, Batches, device_of
from fedalign.fusion.states import State
from fedalign.neurons.watching import in_mode

_LONE_EXAMPLES_TO_A_BATCH = 128


def has_batchnorm(model: nn.Module) -> bool:
    """Whether `model` keeps BatchNorm running statistics."""
    return bool(_tracking_layers(model))


def reestimate_batchnorm(model: nn.Module, batches: Batches) -> None:
    """Recompute the BatchNorm running statistics of `model` in place, from `batches` of shuffled training data.

    They become the mean of the batch statistics, weighted by batch size. Dropout stays off, as in evaluation.
    """
    layers = _tracking_layers(model)
    if not layers:
        return
    seen: Counter[nn.Module] = Counter()

    def weigh_batch(layer: _BatchNorm, arguments: tuple[Tensor, ...]) -> None:
        if not seen[layer]:
            layer.reset_running_stats()
        seen[layer] += len(arguments[0])
        layer.momentum = len(arguments[0]) / seen[layer]

    device = device_of(model)
    with batch_statistics(model), torch.no_grad(), ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer, "momentum", layer.momentum)
            undo.enter_context(layer.register_forward_pre_hook(weigh_batch))
        for inputs, _ in without_lone_examples(batches):
            model(inputs.to(device))


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, but for BatchNorm, which uses each batch's own statistics and updates its running ones."""
    with in_mode(model, training=False):
        for layer in _tracking_layers(model):
            layer.training = True
        yield


def load_calibrated(model: nn.Module, state: State, calibration: Batches | None) -> nn.Module:
    """Put `state` into the model, and re-estimate BatchNorm if there is data for it."""
    model.load_state_dict(state)
    if calibration is not None:
        reestimate_batchnorm(model, calibration)
    return model


def _tracking_layers(model: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


def without_lone_examples(batches: Batches) -> Iterator[Batch]:
    """`batches`, with each batch of one example joined to its neighbours, since BatchNorm needs a variance."""
    held: list[Batch] = []
    waiting: list[Batch] = []
    for inputs, labels in batches:
        waiting.append((inputs, labels))
        if len(inputs) > 1 or len(waiting) == _LONE_EXAMPLES_TO_A_BATCH:
            if held:
                yield _joined(held)
            held, waiting = waiting, []
    if sum(len(inputs) for inputs, _ in held + waiting) < 2:
        raise InputError("measuring a model on training data needs at least 2 examples")
    yield _joined(held + waiting)


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return torch.cat([inputs for inputs, _ in batches]), torch.cat([labels for _, labels in batches])
