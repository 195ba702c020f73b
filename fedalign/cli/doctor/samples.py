"""Random images and token sequences with something to learn, so that the checks need no data set."""

import torch
from torch.utils.data import TensorDataset

from fedalign.seeding import torch_rng

_TRAIN, _TEST = 4_000, 32
_CLASSES, _VOCABULARY, _CONTEXT = 10, 64, 64


def images() -> tuple[TensorDataset, TensorDataset]:
    """Noise of CIFAR's shape, tinted by its class."""
    rng = torch_rng(0, "doctor", "images")
    labels = torch.arange(_TRAIN + _TEST) % _CLASSES
    tints = torch.randint(64, (_CLASSES, 3, 1, 1), generator=rng, dtype=torch.uint8)
    return _split(
        tints[labels] + torch.randint(192, (len(labels), 3, 32, 32), generator=rng, dtype=torch.uint8), labels
    )


def text() -> tuple[TensorDataset, TensorDataset]:
    """Sequences in which each token is the last plus one, two or three."""
    strides = torch.randint(1, 4, (_TRAIN + _TEST, _CONTEXT + 1), generator=torch_rng(0, "doctor", "text"))
    tokens = strides.cumsum(1) % _VOCABULARY
    return _split(tokens[:, :-1], tokens[:, 1:])


def _split(inputs: torch.Tensor, labels: torch.Tensor) -> tuple[TensorDataset, TensorDataset]:
    return TensorDataset(inputs[:_TRAIN], labels[:_TRAIN]), TensorDataset(inputs[_TRAIN:], labels[_TRAIN:])
