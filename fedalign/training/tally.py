"""A client's training loss and online accuracy."""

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
        self.reduce()
        loss, correct = torch.stack(self._sums).cpu().double().sum(0).tolist()
        return loss / int(self._examples), correct / int(self._examples)
