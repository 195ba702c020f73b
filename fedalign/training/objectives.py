"""What a model's output and a batch's labels mean in each task: logits, a loss, and the answers that are right."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, interpolate, mse_loss, pad

from fedalign.data.batching import IGNORED, send

AUXILIARY_WEIGHT = 0.3
"""The weight of an auxiliary head's loss, as in GoogLeNet (Szegedy et al., arXiv 1409.4842)."""
_BATCHES_AT_ONCE = 64
# Up to this many of a client's logits wait for the other clients', to be checked against their labels in one call.
_FEW_LOGITS = 1 << 16


class Objective:
    """Cross-entropy. Training, scoring, barriers, matching and diagnostics all go through it.

    The objective alone knows the shapes of logits and labels. A *target* is one thing to get right:

    | Logits | Labels | A target is |
    |---|---|---|
    | (examples, classes) | (examples,) | An example's class |
    | (examples, positions, classes) | (examples, positions) | A token |
    | (examples, classes, height, width) | (examples, height, width) | A pixel's class |

    A token or pixel labelled −100 is ignored. A model that needs another loss carries a subclass as its attribute
    `objective`.

    Examples:
        >>> model, inputs, labels = nn.Identity(), torch.tensor([[0.0, 0.0], [0.0, 9.0]]), torch.tensor([1, 1])
        >>> objective = objective_of(model)
        >>> round(objective(model, inputs, labels).item(), 3), objective.correct(inputs, labels).tolist()
        (0.347, [False, True])
    """

    kind = "multiclass"
    """What `predictions` gives, in torchmetrics' words: "multiclass", "multilabel" or "regression"."""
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
        """The training loss of auxiliary heads, which torchvision names `aux_logits…` or `aux`. None without any."""
        heads = [getattr(output, name) for name in getattr(output, "_fields", ()) if name.startswith("aux_logits")]
        heads += [output.get("aux")] if isinstance(output, Mapping) and "out" in output else []
        losses = [self.loss(self.logits(head), labels) for head in heads if head is not None]
        return AUXILIARY_WEIGHT * torch.stack(losses).sum() if losses else None

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The losses of the targets that count, reduced as in PyTorch: "mean", "sum" or "none"."""
        if _are_masks(labels):
            # PyTorch's own reductions over pixels do not repeat on a GPU, and its mean over no pixels is NaN.
            losses = cross_entropy(logits, labels, reduction="none", ignore_index=IGNORED)
            if reduction == "none":
                return losses[labels != IGNORED]
            return losses.sum() / (labels != IGNORED).sum().clamp(min=1) if reduction == "mean" else losses.sum()
        if not by_position(logits, labels):
            return cross_entropy(logits, labels, reduction=reduction)
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction, ignore_index=IGNORED)
        return losses[labels.flatten() != IGNORED] if reduction == "none" else losses

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """True for each target that is predicted rightly. An output that is not a number is wrong."""
        classes = 2 if by_position(logits, labels) else 1
        # On images, `max` is many times as fast as `argmax`.
        chosen = logits.max(dim=classes).indices if _are_masks(labels) else logits.argmax(dim=classes)
        return (chosen == labels) & ~logits.isnan().any(dim=classes)

    def count(self, labels: Tensor) -> Tensor | int:
        """The number of targets in `labels` that count towards the loss."""
        return (labels != IGNORED).sum() if labels.ndim > 1 and not labels.is_floating_point() else len(labels)

    def trimmed(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The batch without padding that none of its examples needs. It may read back, so it is not for the step."""
        return inputs, labels

    def run_for_activations(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        """Run `model` on a batch whose activations are being recorded. Prompts and answers run without padding."""
        model(inputs)

    def rows(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`logits` as a table with a column for each class, and its rows' `labels`. Ignored targets are left out."""
        if not _are_masks(labels) and not by_position(logits, labels):
            return logits, labels
        counted = labels != IGNORED
        return (logits.movedim(1, -1) if _are_masks(labels) else logits)[counted], labels[counted]

    def probabilities(self, logits: Tensor) -> Tensor:
        """The probability of each class, for `logits` that `rows` gave."""
        return logits.softmax(dim=-1)

    def predictions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions and the targets, as the `update` of a torchmetrics metric of this `kind` takes them."""
        logits, labels = self.rows(logits, labels)
        return self.probabilities(logits), labels.long()

    def mean_logits(self, members: Iterable[Tensor]) -> Tensor:
        """The logits of an ensemble's mean probabilities, from each of its `members`' logits, as `rows` gives them."""
        return reduce(torch.logaddexp, (logits.log_softmax(dim=-1) for logits in members)).log_softmax(dim=-1)


class OneLogit(Objective):
    """Two classes from a model with one output, the log-odds z of the second class.

    Its logits are (0, z), whose cross-entropy is the binary cross-entropy of z.

    Examples:
        >>> OneLogit().logits(torch.tensor([[2.0], [-1.0]])).tolist()
        [[0.0, 2.0], [0.0, -1.0]]
    """

    def logits(self, output: Any) -> Tensor:
        """The two logits for a model's `output` of (examples,) or (examples, 1)."""
        return _as_two_logits(_as_column(super().logits(output)))


class Segmentation(Objective):
    """A class for each pixel: the mean cross-entropy over the pixels that are not ignored.

    A model with one output channel gives the log-odds of the second of two classes, as under `OneLogit`.

    Examples:
        >>> masks = torch.tensor([[[0, 1], [1, -100]]])
        >>> round(Segmentation()(nn.Identity(), torch.zeros(1, 1, 2, 2), masks).item(), 3)
        0.693
    """

    size: tuple[int, ...] | None = None
    """If set, the (height, width) to which the logits are enlarged, as transformers' models need."""

    def logits(self, output: Any) -> Tensor:
        """The logits of (examples, classes, height, width) in a model's `output`. torchvision names them `out`."""
        logits = super().logits(output.get("out", output) if isinstance(output, Mapping) else output)
        if not isinstance(logits, Tensor) or logits.ndim != 4:
            return logits
        return _as_two_logits(interpolate(logits, self.size, mode="bilinear") if self.size else logits)


class MultiLabel(Objective):
    """Any number of labels for each example: binary cross-entropy, with one logit for each label.

    Labels are 0 or 1, as floats of (examples, labels). Each is a target, so accuracy is the share that is right.

    Examples:
        >>> MultiLabel().correct(torch.tensor([[2.0, -1.0, 3.0]]), torch.tensor([[1.0, 0.0, 0.0]])).tolist()
        [[True, True, False]]
    """

    kind = "multilabel"

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        losses = binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction=reduction)
        return losses.flatten() if reduction == "none" else losses

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits > 0) == (labels > 0.5)) & ~logits.isnan()

    def count(self, labels: Tensor) -> int:
        return labels.numel()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def mean_logits(self, members: Iterable[Tensor]) -> Tensor:
        absent, present = super().mean_logits(pad(logits[..., None], (1, 0)) for logits in members).unbind(-1)
        return present - absent


class SquaredError(Objective):
    """Regression: the squared difference between a model's one output and the label.

    Examples:
        >>> SquaredError()(nn.Identity(), torch.tensor([[1.0], [2.0]]), torch.tensor([1.0, 4.0])).item()
        2.0
    """

    kind = "regression"
    has_accuracy = False

    def logits(self, output: Any) -> Tensor:
        """The predictions in a model's `output`, as (examples, 1)."""
        return _as_column(super().logits(output))

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        return mse_loss(logits.reshape(labels.shape), labels.to(logits.dtype), reduction=reduction)

    def correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels, dtype=torch.bool)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits

    def predictions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits.flatten(), labels.flatten()

    def mean_logits(self, members: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(members)).mean(dim=0)


def _as_column(values: Any) -> Any:
    return values[:, None] if isinstance(values, Tensor) and values.ndim == 1 else values


def _as_two_logits(logits: Any) -> Any:
    has_one = isinstance(logits, Tensor) and logits.shape[1:2] == (1,)
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if has_one else logits


def _are_masks(labels: Tensor) -> bool:
    return labels.ndim > 2 and not labels.is_floating_point()


_CLASSIFICATION = Objective()


def objective_of(model: nn.Module) -> Objective:
    """The objective that `model` carries, or else cross-entropy."""
    own = getattr(model, "objective", None)
    return own if isinstance(own, Objective) else _CLASSIFICATION


def by_position(logits: Tensor, labels: Tensor) -> bool:
    """Whether `labels` has a target for each position of `logits`, and not one class for each example."""
    return isinstance(logits, Tensor) and logits.ndim == 3 and labels.shape == logits.shape[:2]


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
        self._examples = self._examples + objective.count(labels)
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
    counts = [count or max(1, int(tally._examples)) for tally, count in zip(tallies, targets, strict=True)]
    return [(loss / count, right / count) for loss, right, count in zip(losses, correct, counts, strict=True)]


def _joined(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    logits, labels = zip(*batches, strict=True)
    return (logits[0], labels[0]) if len(labels) == 1 else (torch.cat(logits), torch.cat(labels))


def _totals(groups: list[list[Tensor]]) -> list[float]:
    """The sum of each group of scalars, with one read-back."""
    scalars = [scalar for group in groups for scalar in group]
    values = iter(torch.stack(scalars).tolist() if scalars else [])
    return [sum(islice(values, len(group))) for group in groups]
