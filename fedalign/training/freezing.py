"""Hold masked weights bit for bit, whatever the optimiser does to them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.masks import Mask
from fedalign.training.foreach import apply_all, copy_all

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(weight: Tensor) -> Tensor:
    return weight.detach().view(_SAME_SIZE_INTEGER[weight.element_size()])


class Freezer:
    """Puts the frozen entries back after each step. The tensors never move, so the step can be captured.

    Zeroing a gradient would leave weight decay, momentum and corrections free to move the weight.
    Restoring is `held + weight × free` on the weights' bit patterns: one pass, and exact even for −0 and NaN.

    Args:
        mask: The mask to apply to `weights`.
        frozen: `mask.frozen(weights)`, if that has been drawn already.
    """

    free: dict[str, Tensor]
    """For each masked weight, 1 where it trains now and 0 where it does not."""

    def __init__(self, mask: Mask, weights: Mapping[str, Tensor], frozen: Mapping[str, Tensor] | None = None) -> None:
        frozen = mask.frozen(weights) if frozen is None else frozen
        self._weights = {name: weights[name] for name in frozen}
        self._bits = {name: _bits(weight) for name, weight in self._weights.items()}
        self._held, self._frozen, self.unfrozen = (
            {name: torch.empty_like(bits) for name, bits in self._bits.items()} for _ in range(3)
        )
        self._on_cpu = all(bits.device.type == "cpu" for bits in self._bits.values())
        self.load(mask, frozen)

    def load(self, mask: Mask, frozen: Mapping[str, Tensor]) -> None:
        """Change to another mask over the same weights."""
        self.mask, self.free = mask, self.unfrozen
        for name, ones in self._frozen.items():
            torch.bitwise_xor(ones.copy_(frozen[name].view(torch.uint8)), 1, out=self.unfrozen[name])

    def switch_step(self, steps: int) -> int | None:
        """How many of `steps` come before the mask reverses. An odd step goes to the first half."""
        return (steps + 1) // 2 if self.mask.reverses and steps > 1 else None

    def hold(self, *, reverse: bool = False) -> None:
        """Freeze the mask's entries, or with `reverse` all the others, at their present values."""
        frozen, self.free = (self.unfrozen, self._frozen) if reverse else (self._frozen, self.unfrozen)
        held, bits, ones = list(self._held.values()), list(map(self._current_bits, frozen)), list(frozen.values())
        if self._on_cpu:
            for target, pattern, kept in zip(held, bits, ones, strict=True):
                torch.mul(pattern, kept, out=target)
        else:
            # Two passes over the memory, but two launches and not one for each weight.
            copy_all(held, bits)
            apply_all(torch._foreach_mul_, held, ones)

    def restore(self) -> None:
        """Put the frozen entries back to the values that `hold` saw."""
        for name, free in self.free.items():
            bits = self._current_bits(name)
            torch.addcmul(self._held[name], bits, free, out=bits)

    def hide_gradients(self) -> None:
        """Zero the frozen entries' gradients, since clipping and some optimisers mix a tensor's entries."""
        for name, free in self.free.items():
            if (gradient := self._weights[name].grad) is not None and not gradient.is_sparse:
                gradient.mul_(free)

    def prune(self) -> None:
        """Set the mask's entries to zero."""
        for name, ones in self.unfrozen.items():
            self._current_bits(name).mul_(ones)

    def _current_bits(self, name: str) -> Tensor:
        # An optimiser that assigns to `weight.data` moves the weight.
        if self._bits[name].data_ptr() != self._weights[name].data_ptr():
            self._bits[name] = _bits(self._weights[name])
        return self._bits[name]
