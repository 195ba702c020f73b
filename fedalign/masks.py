"""The fixed-weight mask of training-time neuron alignment (Li et al., arXiv 2402.01342)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor

from fedalign.errors import InputError, RunError
from fedalign.seeding import numpy_rng


@dataclass(frozen=True)
class Mask:
    """Freezes each scalar with probability `ratio`. It is a function of `seed` and a parameter's name alone.

    `layers` are the layers or parameters to mask, by name or `*` pattern; empty is all. For another rule, override
    `frozen`: the server calls it once a round, on the global weights, and sends the clients its answer.

    Examples:
        >>> Mask(seed=0, ratio=1.0, layers=("fc",)).frozen({"fc.bias": torch.zeros(2), "head.bias": torch.zeros(2)})
        {'fc.bias': tensor([True, True])}
    """

    seed: int
    ratio: float
    layers: tuple[str, ...] = ()
    reverses: bool = False
    """FedPNU: the second half of local training freezes the other entries."""

    def frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each masked tensor among `tensors`, a boolean CPU tensor that is true at the frozen entries."""
        return {name: self._draw(name, tensors[name].shape) for name in select_layers(tensors, self.layers)}

    def _draw(self, name: str, shape: torch.Size) -> Tensor:
        size = math.prod(shape)
        # NumPy promises the raw stream across versions, which it does not for distributions.
        bits = numpy_rng(self.seed, name).bit_generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
        return torch.from_numpy(bits < round(self.ratio * 2**32)).view(shape)


@dataclass(frozen=True)
class ListedMask(Mask):
    """A mask written out for sending: `layers` are exact names, and `bits` hold a bit for each of their entries."""

    bits: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, frozen: Mapping[str, Tensor], *, reverses: bool) -> "ListedMask":
        """The mask that freezes what `frozen` marks."""
        bits = tuple(np.packbits(entries.cpu().numpy().reshape(-1)).tobytes() for entries in frozen.values())
        return cls(0, 0.0, tuple(frozen), reverses, bits)

    def frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def unpacked(bits: bytes, shape: torch.Size) -> Tensor:
            return (
                torch.from_numpy(np.unpackbits(np.frombuffer(bits, np.uint8), count=shape.numel())).bool().view(shape)
            )

        listed = zip(self.layers, self.bits, strict=True)
        return {name: unpacked(bits, tensors[name].shape) for name, bits in listed if name in tensors}


@dataclass(frozen=True)
class Anchors(Mask):
    """A mask with values. It holds the share `ratio`, and at least two, of each neuron's incoming weights.

    The values are normal draws, and a neuron's have the root-mean-square norm `norm`. Biases are left free, and so is
    a layer whose neurons have under three inputs.
    """

    norm: float = 3.0

    def frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().frozen({name: one for name, one in tensors.items() if math.prod(one.shape[1:]) > 2})

    def placed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A copy of each masked tensor among `tensors`, with the anchors' values in it."""
        placed = {}
        for name, frozen in self.frozen(tensors).items():
            neurons, count, weight = len(frozen), int(frozen[0].sum()), tensors[name].detach()
            bits = numpy_rng(self.seed, name, "values").bit_generator.random_raw(neurons * count)
            values = torch.special.ndtri(torch.from_numpy(((bits >> 12) + 0.5) / 2**52)) * self.norm / math.sqrt(count)
            placed[name] = weight.contiguous().masked_scatter(frozen.to(weight.device), values.to(weight))
        return placed

    def _draw(self, name: str, shape: torch.Size) -> Tensor:
        inputs = math.prod(shape[1:])
        count = min(max(2, round(self.ratio * inputs)), inputs - 1)
        ranks = numpy_rng(self.seed, name).bit_generator.random_raw((shape[0], inputs))
        return torch.from_numpy(ranks < np.partition(ranks, count)[:, count, None]).view(shape)


def is_seeded(mask: Mask) -> bool:
    """Whether `mask` keeps the rule of `Mask` or of `Anchors`, so that a client can draw it from its seed."""
    return any(type(mask).frozen is kind.frozen and type(mask)._draw is kind._draw for kind in (Mask, Anchors))


def plain(mask: Mask) -> Mask:
    """A seeded `mask` as an instance of `Mask` or `Anchors` itself, which a message can carry."""
    fields = mask.seed, mask.ratio, mask.layers, mask.reverses
    return Anchors(*fields, mask.norm) if isinstance(mask, Anchors) else Mask(*fields)


def drawn(mask: Mask, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`mask.frozen(parameters)`, checked, and with each tensor in its parameter's shape and on its device."""
    frozen, who = {}, f"{type(mask).__name__}.frozen"
    for name, entries in mask.frozen(parameters).items():
        if name not in parameters:
            raise RunError(f"{who} masks {name!r}, which is not a trainable parameter")
        shape = parameters[name].shape
        # PyTorch would spread a value for each neuron along the wrong axis of a square weight.
        fits = entries.dim() == len(shape) and all(
            side in (1, full) for side, full in zip(entries.shape, shape, strict=True)
        )
        if entries.dtype != torch.bool or not fits:
            raise RunError(
                f"{who} gives {name} a {entries.dtype} tensor of shape {tuple(entries.shape)}; "
                f"it needs a boolean one of shape {tuple(shape)}, where any side may be 1"
            )
        frozen[name] = entries.to(parameters[name].device).expand(shape)
    return frozen


def select_layers(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The `names` that match one of `patterns`, or lie inside a layer that does. No patterns select all."""
    return [
        name
        for name in names
        if not patterns or any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
    ]


def check_layers(names: Sequence[str], patterns: Sequence[str], key: str) -> None:
    """Refuse any of `patterns`, from the setting `key`, that matches none of `names`."""
    for pattern in patterns:
        if not select_layers(names, [pattern]):
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            shown = ", ".join(layers[:20]) + (", ..." if len(layers) > 20 else "")
            raise InputError(f"{key}: {pattern!r} matches no parameter; the model's layers are {shown}")
