"""A client's training loss and online accuracy."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from fedalign.data.batching import send
from fedalign.training.objectives import Objective, count_targets

_BATCHES_AT_ONCE = 64
# Up to this many of a client's logits wait for the other clients', to be checked against their labels in one call.
_FEW_LOGITS = 1 << 16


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
