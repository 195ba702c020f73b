"""The entries of a model that a client can change, as one vector."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedalign.data.batching import send

State = dict[str, Tensor]


class Layout:
    """The parameters of these `shapes`, end to end, without their `frozen` entries.

    `frozen` is on the CPU, so that nothing here waits for a GPU.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], frozen: Mapping[str, Tensor]) -> None:
        self.shapes, self._frozen = shapes, {name: one.numpy() for name, one in frozen.items() if name in shapes}
        self._lengths = [shape.numel() for shape in shapes.values()]
        self.sizes = {
            name: length - int(np.count_nonzero(self._frozen.get(name, ())))
            for name, length in zip(shapes, self._lengths, strict=True)
        }
        """Each parameter's free entries."""
        self.size, self.total = sum(self.sizes.values()), sum(self._lengths)
        self.is_masked = self.size < self.total
        self._placed: dict[torch.device, Tensor] = {}

    def flat(self, state: Mapping[str, Tensor]) -> Tensor:
        """All entries of the parameters in `state`, frozen or free, in the widest of their types."""
        return torch.cat([state[name].reshape(-1) for name in self.shapes])

    def free(self, flat: Tensor) -> Tensor:
        """The free entries of `flat`."""
        return flat.index_select(0, self._positions_on(flat.device)) if self.is_masked else flat

    def with_free(self, flat: Tensor, values: Tensor) -> Tensor:
        """`flat` with `values` for its free entries. It may edit `flat`."""
        return flat.index_copy_(0, self._positions_on(flat.device), values) if self.is_masked else values

    def named(self, flat: Tensor) -> State:
        """The inverse of `flat`, as views."""
        parts = zip(self.shapes.items(), flat.split(self._lengths), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    @cached_property
    def _positions(self) -> np.ndarray:
        frozen = [self._frozen.get(name, np.zeros(shape, bool)).reshape(-1) for name, shape in self.shapes.items()]
        return np.flatnonzero(~np.concatenate(frozen))

    def _positions_on(self, device: torch.device) -> Tensor:
        if device not in self._placed:
            self._placed[device] = send(self._positions, device)
        return self._placed[device]
