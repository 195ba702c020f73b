"""Token sequences: how they are stored, and cut into batches."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fedalign.data.batching import Batch, Batcher, Device, Examples, send
from fedalign.data.sampling import Indices

IGNORED = -100
"""The target of a position that counts towards no loss, as in PyTorch and Hugging Face."""


@dataclass(frozen=True)
class Tokens:
    """What a model must know of token data.

    Attributes:
        vocabulary: The number of token ids.
        has_targets: Each position has a target, as in next-token prediction. Otherwise a sequence has one class.
        pad: The id that fills a sequence out, if one is set aside for that.
    """

    vocabulary: int
    has_targets: bool
    pad: int | None = None


def stacked(inputs: Sequence[Indices], targets: Sequence[Indices] | None, length: int, pad: int) -> NDArray[np.int32]:
    """An array of (examples, 1 or 2, length): the inputs and any targets, padded on the right."""
    array = np.full((len(inputs), 1 if targets is None else 2, length), IGNORED, np.int32)
    array[:, 0] = pad
    for plane, sequences in enumerate([inputs] if targets is None else [inputs, targets]):
        for row, sequence in zip(array, sequences, strict=True):
            row[plane, : len(sequence)] = sequence
    return array


def digest_of(*parts: NDArray[np.integer]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part.shape).encode() + part.astype("<i8").tobytes())
    return digest.hexdigest()


class TokenBatcher(Batcher):
    """Makes int64 batches of (examples, positions), with a target for each position or a class for each example."""

    def __init__(self, length: int) -> None:
        super().__init__((1, 1, length), [0], [1])
        self.input_shape = (length,)

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        device = torch.device(where or "cpu")
        stored, rows, labels = examples.images.on(device), send(examples.rows, device), send(examples.labels, device)
        renamed = None if examples.token_order is None else send(examples.token_order, device)
        for chosen, classes in zip(rows.split(batch_size), labels.split(batch_size), strict=True) if len(rows) else ():
            batch = stored.index_select(0, chosen).long()
            if renamed is not None:
                batch = torch.where(batch < 0, batch, renamed[batch.clamp(min=0)])
            yield batch[:, 0].contiguous(), batch[:, 1].contiguous() if batch.shape[1] > 1 else classes


def target_counts(examples: Examples, vocabulary: int) -> Indices:
    """How often each token is a target in `examples`."""
    targets = examples.images.on(torch.device("cpu")).numpy()[examples.rows, 1]
    targets = targets[targets >= 0]
    return np.bincount(targets if examples.token_order is None else examples.token_order[targets], minlength=vocabulary)
