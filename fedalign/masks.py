"""The fixed-weight mask of training-time neuron alignment (Li et al., arXiv 2402.01342)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor

from fedalign.errors import InputError
from fedalign.seeding import numpy_rng


@dataclass(frozen=True)
class Mask:
    """Freezes each scalar with probability `ratio`. It is a function of its seed and a parameter's name alone."""

    seed: int
    ratio: float
    layers: tuple[str, ...] = ()
    reverses: bool = False
    """FedPNU: the second half of local training freezes the other entries."""

    def frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each masked tensor, a boolean CPU tensor that is true where it is frozen."""
        return {name: self._draw(name, tensors[name].shape) for name in select_layers(tensors, self.layers)}

    def _draw(self, name: str, shape: torch.Size) -> Tensor:
        size = math.prod(shape)
        # NumPy promises the raw stream across versions, which it does not for distributions.
        bits = numpy_rng(self.seed, name).bit_generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
        return torch.from_numpy(bits < round(self.ratio * 2**32)).view(shape)


def select_layers(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The parameter names that match a pattern, or lie inside a layer that does. No patterns select all."""
    return [
        name
        for name in names
        if not patterns or any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
    ]


def check_layers(names: Sequence[str], patterns: Sequence[str], key: str) -> None:
    for pattern in patterns:
        if not select_layers(names, [pattern]):
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            shown = ", ".join(layers[:20]) + (", ..." if len(layers) > 20 else "")
            raise InputError(f"{key}: {pattern!r} matches no parameter; the model's layers are {shown}")
