"""Turn a model and a batch into logits, a loss and a count of right answers, and add those up over the steps."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from fedalign.data.batching import send
from fedalign.data.text.tokens import IGNORED

AUXILIARY_WEIGHT = 0.3
"""The weight of an auxiliary head's loss, as in GoogLeNet (Szegedy et al., arXiv 1409.4842)."""
_BATCHES_AT_ONCE = 64
# Up to this many of a client's logits wait for the other clients', to be checked against their labels in one call.
_FEW_LOGITS = 1 << 16


class Objective:
    """Cross-entropy. Training, scoring, barriers, matching and diagnostics all go through it.

    Logits of (examples, positions, classes) take a target for each position, and a target of −100 is ignored.
    A model that needs another loss carries a subclass as its attribute `objective`.

    Examples:
        >>> model, inputs, labels = nn.Identity(), torch.tensor([[0.0, 0.0], [0.0, 9.0]]), torch.tensor([1, 1])
        >>> objective = objective_of(model)
        >>> round(objective(model, inputs, labels).item(), 3), objective.correct(inputs, labels).tolist()
        (0.347, [False, True])
    """

    has_accuracy = True
    """False where no answer is simply right or wrong. Runs then log no accuracy."""

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The loss of one forward pass."""
        return self.loss(self.logits(model(inputs)), labels, reduction)

    def logits(self, output: Any) -> Tensor:
        """The logits, in float32 or wider, from a tensor, an `output` with `logits`, or the first item of a tuple."""
        if isinstance(output, Mapping):
            output = output.get("logits", output)
        elif not isinstance(output, Tensor):
            output = getattr(output, "logits", output[0] if isinstance(output, tuple) and output else output)
        return output.float() if isinstance(output, Tensor) and output.dtype != torch.float64 else output

    def auxiliary_loss(self, output: Any, labels: Tensor) -> Tensor | None:
        """The training loss of auxiliary heads, which torchvision's outputs name `aux_logits…`. None without any."""
        heads = [getattr(output, name) for name in getattr(output, "_fields", ()) if name.startswith("aux_logits")]
        losses = [self.loss(head.float(), labels) for head in heads if head is not None]
        return AUXILIARY_WEIGHT * torch.stack(losses).sum() if losses else None

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The losses of the examples or targets that count, reduced as in PyTorch: "mean", "sum" or "none"."""
        if not by_position(logits, labels):
            return cross_entropy(logits, labels, reduction=reduction)
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction, ignore_index=IGNORED)
        return losses[labels.flatten() != IGNORED] if reduction == "none" else losses

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """True for each right answer. An output that is not a number is wrong."""
        classes = 2 if by_position(logits, labels) else 1
        return (logits.argmax(dim=classes) == labels) & ~logits.isnan().any(dim=classes)


class SquaredError(Objective):
    """Regression: the squared difference between a model's one output and the label.

    Examples:
        >>> SquaredError()(nn.Identity(), torch.tensor([[1.0], [2.0]]), torch.tensor([1.0, 4.0])).item()
        2.0
    """

    has_accuracy = False

    def logits(self, output: Any) -> Tensor:
        """The predictions in a model's `output`, as (examples, 1)."""
        predictions = super().logits(output)
        return predictions[:, None] if isinstance(predictions, Tensor) and predictions.ndim == 1 else predictions

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        return mse_loss(logits.reshape(labels.shape), labels.to(logits.dtype), reduction=reduction)

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels, dtype=torch.bool)


_CLASSIFICATION = Objective()


def objective_of(model: nn.Module) -> Objective:
    """The objective that `model` carries, or else cross-entropy."""
    own = getattr(model, "objective", None)
    return own if isinstance(own, Objective) else _CLASSIFICATION


def by_position(logits: Tensor, labels: Tensor) -> bool:
    """Whether `labels` has a target for each position of `logits`, and not one class for each example."""
    return isinstance(logits, Tensor) and logits.ndim == 3 and labels.shape == logits.shape[:2]


def count_targets(labels: Tensor) -> Tensor | int:
    """The number of targets in `labels` that count towards the loss."""
    return (labels != IGNORED).sum() if labels.ndim == 2 and not labels.is_floating_point() else len(labels)


class Tally:
    """Sums each batch's loss and right answers, from before its step. It sums on the device, so no step waits."""

    def __init__(self, objective: Objective | None = None) -> None:
        self._objective = objective or Objective()
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._unchecked: tuple[Tensor, Tensor] | None = None
        self._losses: list[Tensor] = []
        self._correct: list[Tensor] = []
        self._examples: Tensor | int = 0

    def add(self, scores: Tensor, labels: Tensor) -> None:
        """Count a batch, from its logits."""
        self._waiting.append((scores, labels))
        # Logits for every position are too large to keep.
        if len(self._waiting) == _BATCHES_AT_ONCE or labels.ndim > 1:
            self.reduce()

    def reduce(self) -> None:
        """Sum the batches so far, without reading anything back."""
        if not self._waiting:
            return
        objective, (logits, labels) = self._objective, _joined(self._waiting)
        self._waiting.clear()
        self._losses.append(objective.loss(logits, labels, "sum").detach())
        self._examples = self._examples + count_targets(labels)
        by_row = labels.ndim == 1 and type(objective).correct is Objective.correct
        if by_row and self._unchecked is None and logits.numel() <= _FEW_LOGITS:
            self._unchecked = logits, labels
        else:
            self._correct.append(objective.correct(logits, labels).sum())

    def means(self) -> tuple[float, float]:
        """The mean loss and the accuracy."""
        return tally_means([self])[0]


def tally_means(tallies: Sequence[Tally]) -> list[tuple[float, float]]:
    """Each tally's mean loss and accuracy, read back from the device together."""
    for tally in tallies:
        tally.reduce()
    losses, correct = _totals([one._losses for one in tallies]), _totals([one._correct for one in tallies])
    if unchecked := {index: tally._unchecked for index, tally in enumerate(tallies) if tally._unchecked}:
        running = tallies[0]._objective.correct(*_joined(unchecked.values())).cumsum(0)
        ends = send(np.array([*accumulate(len(labels) for _, labels in unchecked.values())]) - 1, running.device)
        for index, count in zip(unchecked, np.diff(running[ends].tolist(), prepend=0).tolist(), strict=True):
            correct[index] += count
    # Targets are counted on the device, and rows on the host.
    targets = _totals([[one._examples] if isinstance(one._examples, Tensor) else [] for one in tallies])
    counts = [count or int(tally._examples) for tally, count in zip(tallies, targets, strict=True)]
    return [(loss / count, right / count) for loss, right, count in zip(losses, correct, counts, strict=True)]


def _joined(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    logits, labels = zip(*batches, strict=True)
    return (logits[0], labels[0]) if len(labels) == 1 else (torch.cat(logits), torch.cat(labels))


def _totals(groups: list[list[Tensor]]) -> list[float]:
    """The sum of each group of scalars, with one read-back."""
    scalars = [scalar for group in groups for scalar in group]
    values = iter(torch.stack(scalars).tolist() if scalars else [])
    return [sum(islice(values, len(group))) for group in groups]
