"""Token sequences: how they are stored, and cut into batches."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fedalign.data.batching import IGNORED, Batch, Batcher, Device, Examples, Indices, send

_VALUES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Tokens:
    """What a model must know of token data.

    Attributes:
        vocabulary: The number of token ids.
        has_targets: Each position has a target, as in next-token prediction. Otherwise a sequence has one class.
        pad: The id that fills a sequence out, if one is set aside for that.
        own_pad: The tokeniser's own padding id, which texts may hold too. A pretrained model gets it for `pad`.
        segments: The number of token types, if the data has them. An input is then its id + its type × `vocabulary`.
        alphabet, tokenizer: For text, the characters in the order of their ids, or else the tokeniser's name.
        words: A digest of that tokeniser's vocabulary.
        in_windows: The examples are windows of running text. A short window's last target is stored as an input too.
        longest: For texts to classify and for prompts, the number of tokens that they are cut to.
        longest_answer, prompt_format: For prompts and answers, `data.answer_tokens` and `data.prompt_format`.
    """

    vocabulary: int
    has_targets: bool
    pad: int | None = None
    own_pad: int | None = None
    segments: int = 0
    alphabet: str | None = None
    tokenizer: str | None = None
    words: str | None = None
    in_windows: bool = False
    longest: int | None = None
    longest_answer: int | None = None
    prompt_format: str | None = None

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether a prompt and its answer are two sequences, and not one."""
        return self.prompt_format == "encoder-decoder"


def id_type(count: int) -> np.dtype[np.signedinteger]:
    """The smallest type that holds `count` ids, and `IGNORED`."""
    return np.dtype(np.int8 if count < 2**7 else np.int16 if count < 2**15 else np.int32)


def stacked(inputs: Sequence[Indices], targets: Sequence[Indices] | None, length: int, pad: int) -> NDArray[np.int32]:
    """An array of (examples, 1 or 2, length): the inputs and any targets, padded on the right."""
    array = np.full((len(inputs), 1 if targets is None else 2, length), IGNORED, np.int32)
    array[:, 0] = pad
    for plane, sequences in enumerate([inputs] if targets is None else [inputs, targets]):
        for row, sequence in zip(array, sequences, strict=True):
            row[plane, : len(sequence)] = sequence
    return array


def digest_of(*parts: NDArray[np.integer], in_windows: bool = False) -> str:
    """A digest of the values in `parts`. `in_windows` says that the first part holds windows of running text."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part.shape).encode())
        for block in _blocks(part):
            values = block.astype("<i8")
            if in_windows and part is parts[0]:
                values[:, 0] *= values[:, 1] >= 0
            digest.update(values.tobytes())
    return digest.hexdigest()


def _blocks(array: NDArray[np.integer]) -> Iterator[NDArray[np.integer]]:
    """`array` a few rows at a time, so that working on it in int64 takes little memory."""
    step = max(1, _VALUES_AT_ONCE * len(array) // max(1, array.size))
    return (array[start : start + step] for start in range(0, len(array), step))


class TokenBatcher(Batcher):
    """Makes int64 batches of (examples, positions), with a target for each position or a class for each example."""

    def __init__(self, length: int, tokens: Tokens | None = None) -> None:
        super().__init__((1, 1, length), [0], [1])
        self.input_shape, self.positions = (length,), length
        self._in_windows = bool(tokens and tokens.in_windows)

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        device = torch.device(where or "cpu")
        stored, rows, labels = examples.images.on(device), send(examples.rows, device), send(examples.answers, device)
        renamed = None if examples.token_order is None else send(examples.token_order, device)
        for chosen, classes in zip(rows.split(batch_size), labels.split(batch_size), strict=True) if len(rows) else ():
            batch = stored[chosen].long()
            if self._in_windows:
                batch[:, 0] *= batch[:, 1] >= 0
            if renamed is not None:
                ids = batch % len(renamed)
                batch = torch.where(batch < 0, batch, batch - ids + renamed[ids])
            yield batch[:, 0].contiguous(), batch[:, 1].contiguous() if batch.shape[1] > 1 else classes


def target_counts(examples: Examples, vocabulary: int) -> Indices:
    """How often each token is a target in `examples`."""
    stored, counts = examples.images.on(torch.device("cpu")).numpy(), np.zeros(vocabulary, np.int64)
    step = max(1, _VALUES_AT_ONCE // stored.shape[-1])
    for start in range(0, len(examples), step):
        targets = stored[examples.rows[start : start + step], 1]
        counts += np.bincount(targets[targets >= 0], minlength=vocabulary)
    return counts if examples.token_order is None else counts[np.argsort(examples.token_order)]
