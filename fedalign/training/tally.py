"""A client's training loss and online accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedalign.training.objectives import Objective, count_targets

_BATCHES_AT_ONCE = 64


class Tally:
    """The objective's loss and accuracy on each batch before its step, summed on the device so that no step waits."""

    def __init__(self, objective: Objective | None = None) -> None:
        self._objective = objective or Objective()
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._sums: list[Tensor] = []
        self._examples: Tensor | int = 0

    def add(self, scores: Tensor, labels: Tensor) -> None:
        """Count a batch, from its logits."""
        self._waiting.append((scores, labels))
        # Logits for every position are too large to keep.
        if len(self._waiting) == _BATCHES_AT_ONCE or labels.ndim > 1:
            self.reduce()

    def reduce(self) -> None:
        """Sum the batches so far, without reading anything back."""
        if self._waiting:
            logits, labels = (torch.cat(parts) for parts in zip(*self._waiting, strict=True))
            loss = self._objective.loss(logits, labels, "sum").detach()
            self._sums.append(torch.stack([loss, self._objective.correct(logits, labels).sum(dtype=loss.dtype)]))
            self._examples = self._examples + count_targets(labels)
            self._waiting.clear()

    def means(self) -> tuple[float, float]:
        """The mean loss and the accuracy."""
        return _means_of([self])[0]


def _means_of(tallies: Sequence[Tally]) -> list[tuple[float, float]]:
    """Each tally's mean loss and accuracy, read back from the device together."""
    for tally in tallies:
        tally.reduce()
    sums = torch.stack([pair for tally in tallies for pair in tally._sums]).cpu().double()
    counts: list[Any] = [tally._examples for tally in tallies]
    counts = torch.stack(counts).tolist() if isinstance(counts[0], Tensor) else counts
    totals = [part.sum(0).tolist() for part in sums.split([len(tally._sums) for tally in tallies])]
    return [(loss / count, correct / count) for (loss, correct), count in zip(totals, counts, strict=True)]
