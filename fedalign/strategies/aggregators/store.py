"""Every reply of a round at once, in memory while that is small and on disk after."""

import tempfile
from typing import Any

import numpy as np

from fedalign.clients.messages import State
from fedalign.strategies.aggregators.base import Aggregator
from fedalign.strategies.updates import Round, Update
from fedalign.training.hardware import memory_bytes
from fedalign.training.needs import Needs


class ReplyStore:
    def __init__(self, like: State, memory_limit: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(memory_limit)  # noqa: SIM115  (open until the round ends)
        self._like, self._offsets, self._model_bytes = like, {}, 0
        for name, tensor in like.items():
            self._offsets[name] = self._model_bytes
            self._model_bytes += tensor.nbytes
        self.replies: list[tuple[int, float, dict[str, Any]]] = []
        """Each stored reply's client, examples and metrics."""

    def add(self, update: Update) -> None:
        self._file.seek(len(self.replies) * self._model_bytes)
        for name, tensor in self._like.items():
            self._file.write(update.state[name].to(tensor.dtype).numpy().tobytes())
        self.replies.append((update.client, update.examples, update.metrics))

    def read(self, reply: int, name: str, start: int = 0, count: int | None = None) -> np.ndarray:
        """`count` entries of a tensor from `start`, or all the rest, flat."""
        like = self._like[name].numpy()
        values = np.empty(min(like.size - start, count or like.size), like.dtype)
        self._file.seek(reply * self._model_bytes + self._offsets[name] + start * like.itemsize)
        self._file.readinto(values.data)
        return values

    def close(self) -> None:
        self._file.close()


class StoringAggregator(Aggregator):
    """An aggregator that needs all replies together."""

    needs = Needs(cpu=True)
    memory_limit: int | None = None
    """Bytes of replies to hold before moving them to a temporary file. By default an eighth of the memory."""

    def begin(self, current: Round) -> dict[str, Any]:
        self._store = ReplyStore(current.start, self.memory_limit or memory_bytes() // 8)
        return {}

    def add(self, update: Update) -> None:
        self._store.add(update)

    def finish(self, current: Round) -> State:
        try:
            return self.combine(current, self._store)
        finally:
            self._store.close()

    def combine(self, current: Round, store: ReplyStore) -> State:
        raise NotImplementedError
