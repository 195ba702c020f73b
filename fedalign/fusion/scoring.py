"""A model's loss, accuracy and other metrics."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.neurons.watching import in_mode
from fedalign.training import Objective, objective_of
from fedalign.training.hardware import true_float32
from fedalign.training.metrics import Meter, Metrics, Texts

Batch = tuple[Tensor, Tensor]
Batches = Iterable[Batch]
_EXAMPLES = 8
_MOST_WAITING = 1 << 22


@dataclass(frozen=True)
class Score:
    """Mean `loss` (cross-entropy by default), and `accuracy` from 0 to 1, over `examples` examples, tokens or pixels.

    In regression the accuracy is NaN. `metrics` has the value of any other metric that was asked for.
    """

    loss: float
    accuracy: float
    examples: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def figures(self) -> dict[str, float]:
        """The loss, the accuracy and the `metrics`, by name."""
        return {"loss": self.loss, "accuracy": self.accuracy, **self.metrics}


class Scorer:
    """Adds up a `Score` under `objective`, batch by batch."""

    def __init__(self, objective: Objective, metrics: Metrics | None = None) -> None:
        self._objective, self._meter = objective, Meter(objective, metrics or Metrics())
        self._losses: list[Tensor] = []
        self._hits: list[Tensor] = []
        self._loss, self._correct, self._summed, self.examples = 0.0, 0, 0, 0

    def add(self, logits: Tensor, labels: Tensor, texts: Texts | None = None) -> None:
        """Count a batch, with the `texts` that were generated for it, if any."""
        self._losses.append(self._objective.loss(logits, labels, "none"))
        self._hits.append(self._objective.correct(logits, labels).flatten())
        self._meter.add(logits, labels, texts)
        self.examples += len(self._losses[-1])
        # Each sum waits for the device, and a loss for every pixel is too much to keep.
        if self.examples - self._summed > _MOST_WAITING:
            self._sum()

    def result(self) -> Score:
        """The score so far. Raises InputError if no target has been counted."""
        if not self.examples:
            raise InputError("there are no examples to score the model on")
        self._sum()
        accuracy = self._correct / self.examples if self._objective.has_accuracy else math.nan
        return Score(self._loss / self.examples, accuracy, self.examples, self._meter.values())

    def _sum(self) -> None:
        if self._losses:
            self._loss += float(torch.cat(self._losses).cpu().double().sum())
            self._correct += int(torch.cat(self._hits).sum())
            self._losses, self._hits, self._summed = [], [], self.examples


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


def score(model: nn.Module, batches: Batches, metrics: Metrics | None = None) -> Score:
    """Measure the loss, accuracy and any `metrics` of `model`, in evaluation mode, on `batches` of (inputs, labels).

    An example with a NaN logit counts as wrong.

    Examples:
        >>> logits, labels = torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1])
        >>> result = score(nn.Identity(), [(logits, labels)])
        >>> round(result.loss, 2), result.accuracy, result.examples
        (1.13, 0.5, 2)
    """
    scorer = Scorer(objective_of(model), metrics)
    with evaluating(model):
        for outputs in outputs_of(model, batches, metrics):
            scorer.add(*outputs)
    return scorer.result()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, with no gradients and no TF32."""
    with in_mode(model, training=False), torch.no_grad(), true_float32():
        yield


def outputs_of(
    model: nn.Module, batches: Batches, metrics: Metrics | None = None
) -> Iterator[tuple[Tensor, Tensor, Texts | None]]:
    """For each of `batches`, the logits and labels on the device of `model`, and any texts that `metrics` need."""
    device, objective = device_of(model), objective_of(model)
    generate = getattr(objective, "texts", None) if metrics and metrics.needs_texts else None
    for batch in batches:
        inputs, labels = batch[0].to(device), batch[1].to(device)
        texts = generate(model, inputs, labels) if generate else None
        inputs, labels = objective.trimmed(inputs, labels)
        yield objective.logits(model(inputs)), labels, texts


def logits_of(model: nn.Module, batches: Batches) -> Iterator[Batch]:
    """The logits and labels of each of `batches`, on the device of `model`."""
    return ((logits, labels) for logits, labels, _ in outputs_of(model, batches))


def score_logits(objective: Objective, batches: Batches, metrics: Metrics | None = None) -> Score:
    """The score under `objective` of `batches` of (logits, labels). Any `metrics` of generated text are left out."""
    scorer = Scorer(objective, metrics)
    for logits, labels in batches:
        scorer.add(logits, labels)
    return scorer.result()
