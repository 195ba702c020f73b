"""Any Flower strategy as an aggregator, under fedalign's sampling, masks and checks."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedalign import messages
from fedalign.errors import RunError
from fedalign.messages import State, decode, encode
from fedalign.seeding import seeded_globals
from fedalign.strategies.aggregators.store import ReplyStore, StoringAggregator
from fedalign.strategies.updates import Round

# Where Flower's server optimisers keep their moments, by parameter name.
_MOMENTS = ("m_t", "v_t")


class FlowerAggregator(StoringAggregator):
    """Lets `strategy` combine the parameters. Buffers are averaged, since Flower's optimisers would step them.

    The moments of Flower's own optimisers are kept in `memory`. Any other state of the strategy is not checkpointed.
    """

    def __init__(self, strategy: Strategy, *, seed: int = 0, lr: float | None = None) -> None:
        self.strategy, self._seed = strategy, seed
        self._config = {} if lr is None else {"lr": lr}

    @property
    def is_proximal(self) -> bool:
        """Whether the strategy orders FedProx's term, which takes the place of a correction."""
        return any(hasattr(layer, "proximal_mu") for layer in self._layers())

    def begin(self, current: Round) -> dict[str, Any]:
        super().begin(current)
        arrays = encode({name: current.start[name] for name in current.parameters})
        for layer in self._layers():
            # FedAvgM would carry on from its own copy of the model.
            if hasattr(layer, "current_arrays"):
                layer.current_arrays = None
        self._lend_memory(current)
        # The strategy samples too, and waits for as many nodes as it wants; its choice is not used.
        wanted = [
            getattr(layer, key, 0) for layer in self._layers() for key in ("min_available_nodes", "min_train_nodes")
        ]
        nodes = range(1, max(len(current.cohort), 1, *wanted) + 1)
        grid = cast(Grid, SimpleNamespace(get_node_ids=lambda: list(nodes)))
        with seeded_globals(self._seed, "wrapped-configure", current.number):
            tasks = list(self.strategy.configure_train(current.number, arrays, ConfigRecord(dict(self._config)), grid))
        orders = [record for task in tasks[:1] for record in task.content.config_records.values()]
        entries = {key: value for order in orders for key, value in order.items() if key not in self._config}
        return entries | ({"correction": "prox"} if "proximal-mu" in entries else {})

    def combine(self, current: Round, store: ReplyStore) -> State:
        replies = []
        for index, (client, examples, metrics) in enumerate(store.replies):
            # Entry by entry, since the record's constructor would read and copy each array.
            arrays = ArrayRecord()
            for name in current.parameters:
                arrays[name] = _StoredArray(store, index, name, current.start[name])
            record = MetricRecord({**metrics, messages.EXAMPLES: examples})
            task = Message(RecordDict(), client + 1, "train")
            replies.append(Message(RecordDict({messages.ARRAYS: arrays, messages.METRICS: record}), reply_to=task))
        with seeded_globals(self._seed, "wrapped-aggregate", current.number):
            merged, _ = self.strategy.aggregate_train(current.number, replies)
        if merged is None:
            raise RunError(f"{type(self.strategy).__name__} made no model from round {current.number}'s replies")
        self._take_memory(current)
        return current.mean_state() | decode(merged)

    def _layers(self) -> Iterator[Any]:
        """The strategy, and those that it wraps in turn."""
        layer: Any = self.strategy
        while layer is not None:
            yield layer
            layer = getattr(layer, "strategy", None)

    def _lend_memory(self, current: Round) -> None:
        *_, inner = self._layers()
        for key, tensors in self.memory.items():
            values = {name: tensors[name].numpy().copy() for name in current.parameters}
            setattr(inner, key, values if key in _MOMENTS else list(values.values()))

    def _take_memory(self, current: Round) -> None:
        *_, inner = self._layers()
        for key in (*_MOMENTS, "momentum_vector"):
            if values := getattr(inner, key, None):
                named = values if key in _MOMENTS else dict(zip(current.parameters, values, strict=True))
                old, new = self.memory.get(key, {}), {name: torch.tensor(array) for name, array in named.items()}
                for name, frozen in current.frozen.items():
                    new[name] = torch.where(frozen, old.get(name, 0.0), new[name])
                self.memory[key] = new


class _StoredArray(Array):
    """An array that stays in the store until it is read."""

    def __init__(self, store: ReplyStore, reply: int, name: str, like: torch.Tensor) -> None:
        super().__init__(like.numpy().dtype.name, tuple(like.shape), "numpy.ndarray", b"")
        self._address = store, reply, name

    @property
    def data(self) -> bytes:
        return Array(self.numpy()).data

    @data.setter
    def data(self, value: bytes) -> None:
        if value:
            raise AttributeError("a stored reply cannot be changed in place; assign a new Array")

    def numpy(self) -> np.ndarray:
        store, reply, name = self._address
        return store.read(reply, name).reshape(self.shape)
