"""Coordinate-wise median and trimmed mean (Yin et al., arXiv 1803.01498). Neither weights by examples.

They work on a block of entries at a time, where Flower's own stack a whole tensor from every client.
"""

import numpy as np
import torch

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.strategies.aggregators.base import ReplyStore, StoringAggregator
from fedalign.strategies.updates import Round
from fedalign.training.needs import Needs

_BLOCK_VALUES = 1 << 23


class TrimmedMean(StoringAggregator):
    """The coordinate-wise mean of the clients' states, without each coordinate's lowest and highest values.

    Args:
        trim: The share of clients cut from each end, rounded to the nearest count as `attack.share` is, but leaving
            at least one client; 0 ≤ trim < 0.5.
    """

    needs = Needs(cpu=True)

    def __init__(self, trim: float = 0.2) -> None:
        if not 0 <= trim < 0.5:
            raise InputError(f"need 0 ≤ trim < 0.5, not {trim}")
        self.trim = trim

    def cut(self, clients: int) -> int:
        """How many of the `clients` to cut from each end."""
        return min(int(self.trim * clients + 0.5), (clients - 1) // 2)

    def combine(self, current: Round, store: ReplyStore) -> State:
        clients = len(store.replies)
        cut, block = self.cut(clients), max(1, _BLOCK_VALUES // clients)
        state = {}
        for name, like in current.start.items():
            merged = np.empty(like.numel())
            for start in range(0, like.numel(), block):
                values = np.stack([store.read(reply, name, start, block) for reply in range(clients)], axis=1)
                values.sort(axis=1)
                merged[start : start + block] = values[:, cut : clients - cut].mean(axis=1, dtype=np.float64)
            state[name] = torch.from_numpy(merged).view(like.shape)
        return current.typed(state)


class Median(TrimmedMean):
    """The coordinate-wise median of the clients' states: the middle value, or the mean of the middle two."""

    needs = Needs(cpu=True)

    def __init__(self) -> None:
        super().__init__(0.0)

    def cut(self, clients: int) -> int:
        return (clients - 1) // 2
