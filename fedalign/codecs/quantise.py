"""Stochastic quantisation (Suresh et al., arXiv 1611.00429), block by block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.codecs.base import Codec, CodecContext
from fedalign.training.needs import Needs

_BLOCK = 256


class Quantise(Codec):
    """Rounds each entry to one of 2^`bits` even levels between the least and the greatest of its block of 256.

    It rounds up or down at random, so that the result is right on average. Each block's two ends are sent too.
    The blocks run across the whole update, whatever its layers.
    """

    needs = Needs(private=True)

    def __init__(self, bits: int = 2) -> None:
        if not 1 <= bits <= 8:
            raise ValueError(f"bits must be from 1 to 8, not {bits}")
        self.bits, self._top = bits, 2**bits - 1

    def encode(self, update: Tensor, context: CodecContext) -> dict[str, Tensor]:
        blocks = _padded(update, _BLOCK).view(-1, _BLOCK)
        low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
        position = (blocks - low).div_((high - low).where(high > low, 1.0)).mul_(self._top)
        generator = torch.Generator(update.device).manual_seed(context.seed)
        position += torch.rand(position.shape, generator=generator, device=update.device)
        levels = position.clamp_(max=self._top).to(torch.uint8).view(-1)[: context.size]
        return {"levels": _pack(levels, self.bits), "ends": torch.cat([low, high], 1)}

    def decode(self, encoded: Mapping[str, Tensor], context: CodecContext) -> Tensor:
        low, high = encoded["ends"].chunk(2, 1)
        levels = _padded(_unpack(encoded["levels"]), _BLOCK).view(-1, _BLOCK)
        return (levels * ((high - low) / self._top)).add_(low).view(-1)[: context.size]


def _padded(vector: Tensor, multiple: int) -> Tensor:
    """`vector`, lengthened to a `multiple` with its last entry, which widens no block's range."""
    return torch.cat([vector, vector[-1:].expand(-len(vector) % multiple)])


def _pack(levels: Tensor, bits: int) -> Tensor:
    """A row for each bit of the `levels`, eight entries to a byte."""
    places = torch.arange(8, dtype=torch.uint8, device=levels.device)[:, None]
    rows = _padded(levels, 8).view(8, -1)
    return torch.stack([((rows >> bit & 1) << places).sum(0, dtype=torch.uint8) for bit in range(bits)])


def _unpack(packed: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=packed.device)[:, None]
    return (
        torch.stack([(row >> places & 1) << bit for bit, row in enumerate(packed)]).sum(0, dtype=torch.uint8).view(-1)
    )
