"""Gradients for measuring, which leave the model's own untouched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.seeding import torch_rng
from fedalign.training import objective_of

FISHER_EXAMPLES = 256
# 256 gradients of this length take 134 MB. Longer ones are sketched down to it.
SKETCH_LENGTH = 1 << 17


def gradient_gram(model: nn.Module, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
    """G·Gᵀ for the per-example gradients G, which has the empirical Fisher's non-zero spectrum.

    Long gradients go through one fixed count sketch, which keeps inner products in expectation.
    """
    inputs, labels = inputs[:FISHER_EXAMPLES], labels[:FISHER_EXAMPLES]
    size = sum(parameter.numel() for parameter in parameters)
    rows = parameters[0].new_zeros(len(inputs), min(size, SKETCH_LENGTH))
    signs = None
    if size > SKETCH_LENGTH:
        signs = (2 * torch.randint(2, (size,), generator=torch_rng(0, "fisher"), dtype=torch.int8) - 1).to(rows)
    with differentiating(model, parameters):
        for row, example, answer in zip(rows, inputs.split(1), labels.split(1), strict=True):
            flat = gradient(objective_of(model)(model, example, answer), parameters)
            for piece in (flat if signs is None else flat * signs).split(SKETCH_LENGTH):
                row[: len(piece)] += piece
    return rows @ rows.T


def gradient(value: Tensor, parameters: Sequence[Tensor], **options: Any) -> Tensor:
    """As one vector, leaving every `.grad` alone."""
    parts = torch.autograd.grad(value, list(parameters), materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


@contextmanager
def differentiating(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Track gradients for these parameters and no others."""
    wanted = set(map(id, parameters))
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        for parameter, _ in before:
            parameter.requires_grad_(id(parameter) in wanted)
        with torch.enable_grad():
            yield
    finally:
        for parameter, required in before:
            parameter.requires_grad_(required)
