"""The aggregator's interface, and a base for aggregators that need every reply of a round at once."""

import tempfile
from typing import Any

import numpy as np

from fedalign.clients.messages import State
from fedalign.strategies.parts import RoundPart
from fedalign.strategies.updates import Round, Update
from fedalign.training.needs import Needs, Part
from fedalign.util.cgroups import memory_bytes


class Aggregator(RoundPart, Part):
    """The weighted mean. Subclass it for another rule; the strategy restores frozen entries and types afterwards."""

    needs = Needs(private=True)
    """A subclass that does not set it gets `cpu`, `whole_state` and `edits_model`."""
    updates: list[Update]
    """The round's updates, which `add` gathers if `needs.all_replies` is set."""
    storage_key = "aggregator"
    reorders_units = False
    """Whether it permutes a client's neurons, which kept-local layers would not follow."""

    def begin(self, current: Round) -> dict[str, Any]:
        """Start the `current` round. Returns entries to add to every client's ConfigRecord."""
        return {}

    def add(self, update: Update) -> None:
        """See the `update` in an accepted reply. They come in a fixed order."""
        if self.needs.all_replies:
            self.updates.append(update)

    def finish(self, current: Round) -> State:
        """The next model, once the `current` round's replies are in."""
        return current.mean_state()


class ReplyStore:
    """A round's models, shaped `like` the global model: in memory up to `memory_limit` bytes, and then on disk."""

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
        """Read `count` entries of a reply's tensor from `start`, or else all the rest, as a vector."""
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
        """Make the next model from the replies in `store`."""
        raise NotImplementedError
