"""Hold masked weights bit for bit, whatever the optimiser does to them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.masks import Mask

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(weight: Tensor) -> Tensor:
    return weight.detach().view(_SAME_SIZE_INTEGER[weight.element_size()])


class Freezer:
    """Puts the frozen entries back after each step.

    Zeroing a gradient would leave weight decay, momentum and corrections free to move the weight.
    Restoring is `held + weight × free` on the weights' bit patterns: one pass, and exact even for −0 and NaN.
    """

    def __init__(self, mask: Mask, weights: Mapping[str, Tensor]) -> None:
        self.mask = mask
        frozen = mask.frozen(weights)
        self._bits = {name: _bits(weights[name]) for name in frozen}
        self._frozen = {
            name: torch.empty_like(bits).copy_(frozen[name].view(torch.uint8)) for name, bits in self._bits.items()
        }
        self._unfrozen = {name: 1 - ones for name, ones in self._frozen.items()}
        self._held: dict[str, Tensor] = {}
        self.free = self._unfrozen
        """For each masked weight, 1 where it trains now and 0 where it does not."""

    def switch_step(self, steps: int) -> int | None:
        """How many steps come before the mask reverses. An odd step goes to the first half."""
        return (steps + 1) // 2 if self.mask.reverses and steps > 1 else None

    def hold(self, *, reverse: bool = False) -> None:
        """Freeze the mask's entries, or all the others, at their present values."""
        frozen, self.free = (self._unfrozen, self._frozen) if reverse else (self._frozen, self._unfrozen)
        self._held = {name: bits * frozen[name] for name, bits in self._bits.items()}

    def restore(self) -> None:
        for name, bits in self._bits.items():
            torch.addcmul(self._held[name], bits, self.free[name], out=bits)

    def prune(self) -> None:
        for name, bits in self._bits.items():
            bits.mul_(self._unfrozen[name])
