"""A model's loss and accuracy."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.neurons.watching import in_mode
from fedalign.training import Objective, objective_of
from fedalign.training.hardware import true_float32

Batch = tuple[Tensor, Tensor]
Batches = Iterable[Batch]
_EXAMPLES = 8


@dataclass(frozen=True)
class Score:
    """Mean `loss` (cross-entropy by default), and `accuracy` from 0 to 1, over `examples` examples or tokens.

    In regression the accuracy is NaN.
    """

    loss: float
    accuracy: float
    examples: int


def reusable(batches: Batches) -> Batches:
    """`batches` in a form that allows several passes. A generator is read into a list."""
    return list(batches) if isinstance(batches, Iterator) else batches


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def example_inputs(batches: Batches) -> Tensor:
    """A few inputs, to trace a model with and to check a permutation on."""
    for inputs, _ in batches:
        return inputs[:_EXAMPLES]
    raise InputError("at least one batch of examples is needed")


def score(model: nn.Module, batches: Batches) -> Score:
    """Measure the loss and accuracy of `model`, in evaluation mode, on `batches` of (inputs, labels).

    An example with a NaN logit counts as wrong.

    Examples:
        >>> logits, labels = torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1])
        >>> result = score(nn.Identity(), [(logits, labels)])
        >>> round(result.loss, 2), result.accuracy, result.examples
        (1.13, 0.5, 2)
    """
    with evaluating(model):
        return score_logits(objective_of(model), logits_of(model, batches))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, with no gradients and no TF32."""
    with in_mode(model, training=False), torch.no_grad(), true_float32():
        yield


def logits_of(model: nn.Module, batches: Batches) -> Iterator[Batch]:
    """The logits and labels of each of `batches`, on the device of `model`."""
    device, objective = device_of(model), objective_of(model)
    for inputs, labels in batches:
        yield objective.logits(model(inputs.to(device))), labels.to(device)


def score_logits(objective: Objective, batches: Batches) -> Score:
    """The score under `objective` of `batches` of (logits, labels)."""
    losses, hits = [], []
    for logits, labels in batches:
        losses.append(objective.loss(logits, labels, "none"))
        hits.append(objective.correct(logits, labels))
    examples = sum(map(len, losses))
    if not examples:
        raise InputError("there are no examples to score the model on")
    loss = float(torch.cat(losses).cpu().double().mean())
    return Score(loss, int(torch.cat(hits).sum()) / examples if objective.has_accuracy else math.nan, examples)
