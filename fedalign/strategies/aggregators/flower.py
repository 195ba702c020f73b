"""Any Flower strategy as an aggregator, under fedalign's sampling, masks and checks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyClientSideFixedClipping,
    Strategy,
)

from fedalign.clients import messages
from fedalign.clients.messages import State, decode, encode
from fedalign.errors import RunError
from fedalign.seeding import seeded_globals
from fedalign.strategies.aggregators.base import ReplyStore, StoringAggregator
from fedalign.strategies.updates import Round
from fedalign.training.needs import Needs

# Where Flower's server optimisers keep their moments, by parameter name.
_MOMENTS = ("m_t", "v_t")
_EDITED_RATE, _CLIPPING_NORM = "edited-rate", "clipping-norm"
NEEDS_A_MOD = (
    "only a Flower client mod clips a client's update; set client.mods to flwr.clientapp.mod:fixedclipping_mod, "
    "or for adaptive clipping to flwr.clientapp.mod:adaptiveclipping_mod"
)


class FlowerAggregator(StoringAggregator):
    """Lets `strategy` combine the parameters. Buffers are averaged, since Flower's optimisers would step them.

    The entries that it puts in its messages reach the clients, "lr" among them. The moments of Flower's own optimisers,
    and the norm of its adaptive clipping, are kept in `memory`. A run also checkpoints a subclass's attributes.

    Args:
        seed: Seeds the global generators while the strategy runs.
        lr: The learning rate to show the strategy, where the round's config has none.
        evaluates: Let the strategy choose the clients that evaluate, and combine their metrics.
    """

    needs = Needs(cpu=True, whole_state=True)

    def __init__(self, strategy: Strategy, *, seed: int = 0, lr: float | None = None, evaluates: bool = False) -> None:
        self.strategy, self._seed, self._lr, self.evaluates = strategy, seed, lr, evaluates

    @property
    def is_proximal(self) -> bool:
        """Whether the strategy asks its clients for FedProx's term."""
        return any(hasattr(layer, "proximal_mu") for layer in self._nested_strategies())

    @property
    def clips_on_clients(self) -> bool:
        """Whether the strategy counts on a client mod to clip each update."""
        kinds = DifferentialPrivacyClientSideFixedClipping, DifferentialPrivacyClientSideAdaptiveClipping
        return any(isinstance(layer, kinds) for layer in self._nested_strategies())

    def begin(self, current: Round) -> dict[str, Any]:
        super().begin(current)
        arrays = encode({name: current.start[name] for name in current.parameters})
        for layer in self._nested_strategies():
            # FedAvgM would carry on from its own copy of the model.
            if hasattr(layer, "current_arrays"):
                layer.current_arrays = None
        self._load_strategy_state(current)
        scheduled = current.config.get("lr", self._lr)
        config = ConfigRecord({} if scheduled is None else {"lr": self._rate_to_show(scheduled)})
        shown = dict(config)
        with seeded_globals(self._seed, "wrapped-configure", current.number):
            grid = self._grid(sorted(current.cohort), "min_train_nodes")
            tasks = list(self.strategy.configure_train(current.number, arrays, config, grid))
        if scheduled and "lr" in config and config["lr"] != shown["lr"]:
            self.memory[_EDITED_RATE] = {"": torch.tensor([scheduled, config["lr"]], dtype=torch.float64)}
        sent = {id(record): record for task in tasks for record in task.content.array_records.values()}
        if not all(record is arrays or _same(decode(record), decode(arrays)) for record in sent.values()):
            raise RunError(
                f"{type(self.strategy).__name__} sends arrays of its own, which clients would not get; "
                "change the model in `prepare` of fedalign's FedAvg, or send tensors with a local method's `broadcast`"
            )
        entries = _entries_by_client(tasks)
        if left_out := set(current.cohort) - entries.keys():
            raise RunError(
                f"{type(self.strategy).__name__} samples for itself, as with fraction_train, and sends nothing to "
                f"client {min(left_out)}; let it take every node, and sample with strategy.fraction"
            )
        first = next(iter(entries.values()), {})
        if all(other == first for other in entries.values()):
            return first
        current.client_config = entries
        return {}

    def evaluation_entries(self, server_round: int, arrays: ArrayRecord, clients: int) -> dict[int, dict[str, Any]]:
        """Ask the strategy which of the `clients` should evaluate `arrays`. Returns their config entries."""
        with seeded_globals(self._seed, "wrapped-evaluate", server_round):
            grid = self._grid(range(clients), "min_evaluate_nodes")
            entries = _entries_by_client(self.strategy.configure_evaluate(server_round, arrays, ConfigRecord(), grid))
        return {client: entries[client] for client in sorted(entries) if client < clients}

    def combine_evaluations(self, server_round: int, contents: Mapping[int, RecordDict]) -> MetricRecord | None:
        """The strategy's summary of each client's reply, from their `contents`."""
        replies = [_reply(client, contents[client], "evaluate") for client in sorted(contents)]
        with seeded_globals(self._seed, "wrapped-evaluations", server_round):
            return self.strategy.aggregate_evaluate(server_round, replies)

    def combine(self, current: Round, store: ReplyStore) -> State:
        replies = []
        for index, (client, examples, metrics) in enumerate(store.replies):
            # Entry by entry, since the record's constructor would read and copy each array.
            arrays = ArrayRecord()
            for name in current.parameters:
                arrays[name] = _StoredArray(store, index, name, current.start[name])
            record = MetricRecord({**metrics, messages.EXAMPLES: examples})
            replies.append(_reply(client, RecordDict({messages.ARRAYS: arrays, messages.METRICS: record}), "train"))
        with seeded_globals(self._seed, "wrapped-aggregate", current.number):
            try:
                merged, _ = self.strategy.aggregate_train(current.number, replies)
            except AggregationError as error:
                hint = f"; {NEEDS_A_MOD}" if self.clips_on_clients else ""
                raise RunError(f"{type(self.strategy).__name__} refused the replies: {error}{hint}") from error
        if merged is None:
            raise RunError(f"{type(self.strategy).__name__} made no model from round {current.number}'s replies")
        self._save_strategy_state(current)
        return current.mean_state() | decode(merged)

    def _rate_to_show(self, scheduled: float) -> float:
        """Under Flower a strategy gets one config for the whole run, so a rate that it edits in place stays edited."""
        if _EDITED_RATE not in self.memory:
            return scheduled
        was_scheduled, edited = self.memory[_EDITED_RATE][""].tolist()
        return edited * (scheduled / was_scheduled)

    def _grid(self, clients: Sequence[int], minimum: str) -> Grid:
        """A node for each client, and as many more as the strategy would wait for."""
        wanted = [
            getattr(layer, key, 0) for layer in self._nested_strategies() for key in ("min_available_nodes", minimum)
        ]
        nodes = [client + 1 for client in clients]
        unused = max(nodes, default=0) + 1
        nodes += range(unused, unused + max(1, *wanted) - len(nodes))
        return cast(Grid, SimpleNamespace(get_node_ids=lambda: list(nodes)))

    def _nested_strategies(self) -> Iterator[Any]:
        """The strategy, and those that it wraps in turn."""
        layer: Any = self.strategy
        while layer is not None:
            yield layer
            layer = getattr(layer, "strategy", None)

    def _load_strategy_state(self, current: Round) -> None:
        *_, inner = self._nested_strategies()
        for place, norm in self.memory.get(_CLIPPING_NORM, {}).items():
            [*self._nested_strategies()][int(place)].clipping_norm = norm.item()
        for key in self.memory.keys() - {_EDITED_RATE, _CLIPPING_NORM}:
            values = {name: self.memory[key][name].numpy().copy() for name in current.parameters}
            setattr(inner, key, values if key in _MOMENTS else list(values.values()))

    def _save_strategy_state(self, current: Round) -> None:
        *_, inner = self._nested_strategies()
        adaptive = {
            str(at): one for at, one in enumerate(self._nested_strategies()) if hasattr(one, "target_clipped_quantile")
        }
        if norms := {at: torch.tensor(one.clipping_norm, dtype=torch.float64) for at, one in adaptive.items()}:
            self.memory[_CLIPPING_NORM] = norms
        for key in (*_MOMENTS, "momentum_vector"):
            if values := getattr(inner, key, None):
                named = values if key in _MOMENTS else dict(zip(current.parameters, values, strict=True))
                old, new = self.memory.get(key, {}), {name: torch.tensor(array) for name, array in named.items()}
                for name, frozen in current.frozen.items():
                    new[name] = torch.where(frozen, old.get(name, 0.0), new[name])
                self.memory[key] = new


def _entries_by_client(tasks: Iterable[Message]) -> dict[int, dict[str, Any]]:
    return {
        task.metadata.dst_node_id - 1: {
            key: value for record in task.content.config_records.values() for key, value in record.items()
        }
        for task in tasks
    }


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(tensor.equal(second[name]) for name, tensor in first.items())


def _reply(client: int, content: RecordDict, kind: str) -> Message:
    return Message(content, reply_to=Message(RecordDict(), client + 1, kind))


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
