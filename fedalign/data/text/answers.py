"""Batches of prompts and answers, in which only an answer's tokens are targets.

For a causal model, the inputs are (examples, positions): the prompt and the answer, less its last token. The labels
have the same shape, and hold the next token wherever that belongs to the answer.

For an encoder-decoder, the labels are the answers, as (examples, positions). The inputs are (examples, rows,
positions): the prompt runs over all the rows but the last, which is the answer again. So one tensor holds both, and its
shape alone says where the prompt ends. Its padding is `IGNORED`, like that of all labels.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedalign.data.batching import IGNORED, Batch, Device, Examples, Indices, send
from fedalign.data.text.tokenising import Ids
from fedalign.data.text.tokens import TokenBatcher, Tokens

# Lengths are rounded up to a multiple of this, so that shapes recur and a GPU can reuse its captured steps.
_MULTIPLE = 8


class AnswerBatcher(TokenBatcher):
    """Makes batches of the `stored` rows, which `tokenised_answers` gave with `tokens`.

    A training batch is as long as its own longest row. The batches of a pass `in_order` are equally long, so that they
    can be joined. `input_shape` follows from the settings alone, and so tells nothing of any client's texts.
    """

    def __init__(self, stored: Ids, tokens: Tokens) -> None:
        assert tokens.longest and tokens.longest_answer
        super().__init__(tokens.longest + tokens.longest_answer)
        self._tokens = tokens
        self.positions = _shape((stored >= 0).sum(2), tokens)[-1]

    def in_order(
        self, examples: Examples, batch_size: int, device: Device, channels_last: bool = False
    ) -> Iterator[Batch]:
        return self._batches(examples, batch_size, device, are_equal=True)

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        return self._batches(examples, batch_size, where, are_equal=False)

    def _batches(self, examples: Examples, batch_size: int, where: Device, *, are_equal: bool) -> Iterator[Batch]:
        stored, shape = examples.images.on(torch.device("cpu")).numpy(), None
        chunks = [examples.rows[start : start + batch_size] for start in range(0, len(examples), batch_size)]
        if are_equal and chunks:
            shape = _shape(np.concatenate([(stored[rows] >= 0).sum(2) for rows in chunks]), self._tokens)
        for rows in chunks:
            pairs = [(prompt[prompt >= 0], answer[answer >= 0]) for prompt, answer in stored[rows]]
            yield batch_of(pairs, self._tokens, torch.device(where or "cpu"), shape)


def batch_of(
    pairs: Sequence[tuple[Ids, Ids]], tokens: Tokens, device: torch.device, shape: tuple[int, ...] | None = None
) -> Batch:
    """The inputs and labels for `pairs` of a prompt and an answer. An input has `shape`, or the least that fits."""
    shape = shape or _shape(np.array([[len(prompt), len(answer)] for prompt, answer in pairs]), tokens)
    inputs = np.full((len(pairs), *shape), IGNORED if tokens.is_encoder_decoder else 0, np.int64)
    labels = np.full((len(pairs), shape[-1]), IGNORED, np.int64)
    for row, targets, (prompt, answer) in zip(inputs, labels, pairs, strict=True):
        row.reshape(-1)[: len(prompt)] = prompt
        if tokens.is_encoder_decoder:
            row[-1, : len(answer)] = targets[: len(answer)] = answer
        else:
            end = len(prompt) + len(answer) - 1
            row[len(prompt) : end], targets[len(prompt) - 1 : end] = answer[:-1], answer
    return send(inputs, device), send(labels, device)


def pairs_of(inputs: Tensor, labels: Tensor) -> list[tuple[Ids, Ids]]:
    """The prompt and the answer of each example in a batch: the inverse of `batch_of`."""
    pairs = []
    for row, targets in zip(inputs.cpu().numpy(), labels.cpu().numpy(), strict=True):
        prompt = row[:-1].ravel() if row.ndim == 2 else row[: 1 + (targets >= 0).argmax()]
        pairs.append((prompt[prompt >= 0], targets[targets >= 0]))
    return pairs


def _shape(lengths: Indices, tokens: Tokens) -> tuple[int, ...]:
    """The shape of an input that holds any of the pairs with these `lengths`, which are (pairs, 2)."""
    assert tokens.longest and tokens.longest_answer
    if not tokens.is_encoder_decoder:
        return (min(_rounded_up(lengths.sum(1).max() - 1, _MULTIPLE), tokens.longest + tokens.longest_answer),)
    prompt, answer = lengths.max(0)
    width = min(_rounded_up(answer, _MULTIPLE), tokens.longest_answer)
    return 1 + _rounded_up(prompt, width) // width, width


def _rounded_up(length: int, multiple: int) -> int:
    return int(length + -length % multiple)
