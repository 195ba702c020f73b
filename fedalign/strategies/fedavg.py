"""FedAvg (McMahan et al., arXiv 1602.05629), and the frame that masks, aggregators and local methods fit into."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedalign import messages
from fedalign.errors import DivergedError, InputError, RunError
from fedalign.masks import ListedMask, Mask, drawn
from fedalign.messages import State, decode, encode, record_bytes
from fedalign.seeding import numpy_rng
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.flower_options import FlowerOptions
from fedalign.strategies.nodes import find_nodes, follow_nodes
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import NOT_FINITE, Round, Update, all_finite, reply_metrics

_logger = logging.getLogger("fedalign")


class FedAvg(Strategy):
    """The mean of the sampled clients' models, weighted by their examples.

    Unlike Flower's own, it samples from `seed`, sums in a fixed order, keeps integer buffers' types, leaves out a
    broken reply, and fails when fewer than `min_replies` are good. A message holds the records "arrays" and "config".

    Args:
        seed: Fixes the cohorts, the drop-outs and the masks.
        min_replies: A round with fewer good replies fails. By default that is 1, but a round whose every client
            drops out passes, and leaves the model as it is.
        fraction: The share of clients that train each round.
        fraction_evaluate: The share asked to evaluate each round.
        dropout: The chance that a sampled client drops out.
        aggregator: What makes the next model, in place of the mean: an `Aggregator` or any Flower strategy.
        parameter_names: The arrays that train. By default, those of a floating type but for BatchNorm's statistics.
        min_nodes: Wait for this many nodes before the first round, for at most `wait_seconds`.
        flower: The other arguments of Flower's own FedAvg, such as `fraction_train` and `evaluate_metrics_aggr_fn`.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        fraction: float = 1.0,
        fraction_evaluate: float = 0.0,
        dropout: float = 0.0,
        min_replies: int | None = None,
        aggregator: Aggregator | Strategy | None = None,
        parameter_names: Sequence[str] | None = None,
        min_nodes: int = 2,
        wait_seconds: float = 600.0,
        **flower: Any,
    ) -> None:
        self.flower = FlowerOptions(**flower)
        if self.flower.fraction_train is not None:
            if fraction not in (1, self.flower.fraction_train):
                raise InputError("fraction and fraction_train both give the share of clients that train; set one")
            fraction = self.flower.fraction_train
        min_nodes = self.flower.min_available_nodes or min_nodes
        self._allows_empty_rounds, min_replies = min_replies is None, 1 if min_replies is None else min_replies
        if not (0 < fraction <= 1 and 0 <= fraction_evaluate <= 1 and 0 <= dropout < 1 and min_replies >= 1):
            raise InputError("need 0 < fraction ≤ 1, 0 ≤ fraction_evaluate ≤ 1, 0 ≤ dropout < 1 and min_replies ≥ 1")
        self.seed, self.fraction, self.fraction_evaluate = seed, fraction, fraction_evaluate
        self.dropout, self.min_replies = dropout, min_replies
        self.aggregator = (
            FlowerAggregator(aggregator, seed=seed) if isinstance(aggregator, Strategy) else aggregator or Aggregator()
        )
        self.parameter_names, self.min_nodes, self.wait_seconds = parameter_names, min_nodes, wait_seconds
        self.correction, self.local_methods = ServerHalf(), list[ServerHalf]()
        self.kept = KeptLocal()
        self.nodes: list[int] = []
        self.client_sizes: Sequence[int] | None = None
        self.on_update: Callable[[Update], None] = lambda update: None
        self.round = Round(0, {}, [], [], [])
        self._pack: Callable[[State], ArrayRecord] = encode
        self._tied: Mapping[str, str] = {}

    @property
    def server_halves(self) -> list[ServerHalf]:
        return [*self.local_methods, self.correction]

    def simulate(
        self,
        nodes: list[int],
        client_sizes: Sequence[int],
        tied: Mapping[str, str],
        pack: Callable[[State], ArrayRecord],
        on_update: Callable[[Update], None],
    ) -> None:
        """How fedalign's ServerApp sets up a round. Without this call, each node is one client.

        Args:
            nodes: The nodes, any of which can play any client.
            client_sizes: Each client's examples.
            tied: For a parameter with several names, each later name and its first.
            pack: Makes the array records.
            on_update: Called with each accepted reply.
        """
        self.flower.check_usual_keys()
        self.nodes, self.client_sizes, self._tied, self._pack, self.on_update = (
            nodes,
            client_sizes,
            tied,
            pack,
            on_update,
        )

    def mask(self, server_round: int) -> Mask | None:
        """The mask of `server_round`, which counts from 1. Override this for a schedule of your own."""
        return None

    def prepare(self, state: State) -> State:
        """Change the model, once before each round. Return `state` itself to leave it as it is."""
        return state

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> fraction %s, seed %s, mask %s", self.fraction, self.seed, self.mask(1))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = self._sample(grid, self.fraction, "cohort", server_round)
        dropped = [client for client in sampled if self._drops_out(server_round, client)]
        cohort = sorted(set(sampled) - set(dropped))
        if (sizes := self.client_sizes) is not None:
            cohort.sort(key=lambda client: -sizes[client])

        received = decode(arrays)
        start = self._prepared(received)
        current = self.round = Round(server_round, start, self.parameters_of(start), cohort, dropped, config={**config})
        current.keys = self.flower.arrayrecord_key, self.flower.weighted_by_key
        order: dict[str, Any] = {**self.correction.order(), **config, "server-round": server_round}
        order |= self._draw_mask(current)
        if not cohort:
            return []
        for half in self.server_halves:
            if (moved := half.prepare(current)) is not current.start:
                current.start, current.previous = self._settled(moved), start if server_round > 1 else {}
        order |= self.aggregator.begin(current)
        self.kept.begin(current.start)
        shared = {messages.ARRAYS: arrays if current.start is received else self._pack(current.start)}
        for half in self.server_halves:
            half.begin(current, self._pack)
            shared |= half.shared_records()
        mask_bytes = sum(map(len, order.get("mask-bits", ())))
        current.bytes_down = len(cohort) * (self._bytes(shared.values()) + mask_bytes)

        def task(client: int) -> Message:
            own = {key: record for half in self.server_halves for key, record in half.client_records(client).items()}
            return self._message(MessageType.TRAIN, client, shared | own, order | current.client_config.get(client, {}))

        tasks = map(task, cohort)
        # Each may carry its client's own state, so fedalign's ServerApp takes them one at a time.
        # Anyone else may go through them twice, as Flower's deployment Grid does.
        read_once = self.client_sizes is not None and type(self).configure_train is FedAvg.configure_train
        return tasks if read_once else list(tasks)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        current = self.round
        if not current.cohort and self._allows_empty_rounds and self.min_replies == 1:
            return self._pack(current.start), MetricRecord()
        reported = []
        for reply, update in current._read_all(self._in_order(replies)):
            # A real client would keep its own state, not send it.
            records = messages.array_records(reply.content).items()
            kept = f"/{messages.CLIENT_STATE}"
            current.bytes_up += self._bytes(one for key, one in records if not key.endswith(kept))
            current.add(update)
            shared = self.kept.take(update, current)
            self.aggregator.add(shared)
            for half in self.server_halves:
                half.add(shared)
            if self.flower.train_metrics_aggr_fn:
                reported.append(RecordDict({**reply.content.metric_records, **reply.content.config_records}))
            self.on_update(update)
        self._check_replies()

        if self.parameter_names is None:
            self._confirm_frozen()
        state = self.aggregator.finish(current)
        for half in self.server_halves:
            state = half.finish(state)
        state = self._settled(state | self.kept.mean())
        if not all_finite([state[name].sum() for name in current.parameters]):
            raise DivergedError(f"the model diverged in round {server_round}; try a lower rate")
        if combine := self.flower.train_metrics_aggr_fn:
            return self._pack(state), combine(reported, self.flower.weighted_by_key)
        return self._pack(state), MetricRecord(dict(current.mean_metrics()))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        asked: dict[int, dict[str, Any]] = {}
        if wrapped := self._wrapped_evaluator():
            asked = wrapped.evaluation_entries(server_round, arrays, len(self.client_sizes or self.nodes))
        elif self.fraction_evaluate:
            asked = {client: {} for client in self._sample(grid, self.fraction_evaluate, "evaluators", server_round)}
        order, records = {**config, "server-round": server_round}, {messages.ARRAYS: arrays}
        return [self._message(MessageType.EVALUATE, client, records, order | own) for client, own in asked.items()]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        answered = list(replies)
        good = sorted((reply for reply in answered if reply.has_content()), key=self._content_order)
        if len(good) < len(answered):
            _logger.warning("Round %d: %d clients failed to evaluate", server_round, len(answered) - len(good))
        good = [reply for reply in good if reply_metrics(reply.content).get(self.flower.weighted_by_key) != 0]
        if wrapped := self._wrapped_evaluator():
            by_client = {int(reply.metadata.group_id.rpartition("/")[2]): reply.content for reply in good}
            return wrapped.combine_evaluations(server_round, by_client)
        return self.flower.combine_evaluations([reply.content for reply in good]) if good else None

    def parameters_of(self, state: State) -> list[str]:
        if self.parameter_names is not None:
            return list(self.parameter_names)
        statistics = ("running_mean", "running_var")
        return [name for name, tensor in state.items() if tensor.is_floating_point() and not name.endswith(statistics)]

    def _prepared(self, received: State) -> State:
        if type(self).prepare.__module__.startswith("fedalign."):
            start = self.prepare(received)
        else:
            # Anyone else's may edit what it is given, which the last round's records still share.
            start = self.prepare({name: tensor.clone() for name, tensor in received.items()})
            start = {name: tensor.detach().clone() for name, tensor in start.items()}
        return start if start is received else self._retied(start)

    def _settled(self, state: State) -> State:
        """`state` in the model's own types, with the round's frozen entries put back."""
        current = self.round
        state = current.typed(state)
        for name, frozen in current.frozen.items():
            state[name] = torch.where(frozen, current.start[name], state[name])
        return self._retied(state)

    def _retied(self, state: State) -> State:
        return state | {alias: state[name] for alias, name in self._tied.items()}

    def _draw_mask(self, current: Round) -> dict[str, Any]:
        """Note the round's mask in `current`, and return the entries that tell the clients of it."""
        if (mask := self.mask(current.number)) is None:
            return {}
        is_plain, parameters = type(mask) is Mask, {name: current.start[name] for name in current.parameters}
        frozen = {} if is_plain and mask.reverses else drawn(mask, parameters)
        current.mask = mask if is_plain else ListedMask.of(frozen, reverses=mask.reverses)
        current.frozen = {} if mask.reverses else frozen
        return messages.mask_entries(current.mask)

    def _wrapped_evaluator(self) -> FlowerAggregator | None:
        wrapped = self.aggregator
        return wrapped if isinstance(wrapped, FlowerAggregator) and wrapped.evaluates else None

    def _sample(self, grid: Grid, fraction: float, purpose: str, server_round: int) -> list[int]:
        if not self.nodes:
            samples = self.fraction < 1 or self.dropout > 0 or 0 < self.fraction_evaluate < 1
            self.nodes = find_nodes(grid, self.min_nodes, self.wait_seconds, roll_call=samples)
        elif self.client_sizes is None:
            self.nodes = follow_nodes(grid, self.nodes, self.flower.min_available_nodes or 1, self.wait_seconds)
        clients = len(self.nodes if self.client_sizes is None else self.client_sizes)
        count = self.flower.sample_size(clients, cohort_size(clients, fraction), to_train=purpose == "cohort")
        return sorted(numpy_rng(self.seed, purpose, server_round).choice(clients, count, replace=False).tolist())

    def _bytes(self, records: Iterable[ArrayRecord]) -> int:
        kept = set(self.kept.names)
        return sum(record_bytes(record, kept) for record in records)

    def _drops_out(self, server_round: int, client: int) -> bool:
        return self.dropout > 0 and numpy_rng(self.seed, "drop-out", server_round, client).random() < self.dropout

    def _message(self, kind: str, client: int, records: dict[str, ArrayRecord], order: dict[str, Any]) -> Message:
        names = {messages.ARRAYS: self.flower.arrayrecord_key}
        content = RecordDict({names.get(key, key): record for key, record in records.items()})
        content[self.flower.configrecord_key] = ConfigRecord({**order, "client": client})
        if own := self.kept.of(client):
            content[messages.KEPT_LOCAL] = self._pack(own)
        # Flower copies the group to the reply, even to an error, so it tells whose reply that is.
        return Message(content, self.nodes[client % len(self.nodes)], kind, group_id=self._group(client))

    def _group(self, client: int) -> str:
        return f"{self.round.number}/{client}"

    def _in_order(self, replies: Iterable[Message]) -> Iterator[tuple[int, Message | None]]:
        """Each client with its reply, by (−examples, client), holding back only replies that come early."""
        cohort, waiting, unread = self.round.cohort, {}, iter(replies)
        if self.client_sizes is None:
            waiting = {reply.metadata.group_id: reply for reply in unread}
            cohort = sorted(cohort, key=lambda client: self._content_order(waiting.get(self._group(client))))
        for client in cohort:
            while self._group(client) not in waiting and (reply := next(unread, None)) is not None:
                waiting[reply.metadata.group_id] = reply
            yield client, waiting.pop(self._group(client), None)

    def _content_order(self, reply: Message | None) -> tuple[float, list[bytes], str]:
        """An order that depends on neither arrival nor Flower's random node ids."""
        if reply is None or reply.has_error():
            return 0, [], ""
        metrics = reply_metrics(reply.content)
        examples = metrics.get(self.flower.weighted_by_key)
        arrays = [array.data for record in reply.content.array_records.values() for array in record.values()]
        return -examples if isinstance(examples, int | float) else 0, arrays, repr(metrics)

    def _check_replies(self) -> None:
        current = self.round
        causes = [f"client {client} was left out: {reason}" for client, reason in current.rejected.items()]
        causes += [f"{len(current.dropped)} dropped out"] if current.dropped else []
        cause = "; ".join(causes[:1] + ([f"and {len(causes) - 1} more"] if causes[1:] else []))
        if current.accepted >= self.min_replies:
            if current.rejected:
                _logger.warning("Round %d: %s", current.number, cause)
        elif NOT_FINITE in current.rejected.values():
            raise DivergedError(f"training diverged in round {current.number} ({cause}); try a lower client.lr")
        else:
            raise RunError(
                f"round {current.number} had {current.accepted} good replies, "
                f"and strategy.min_replies is {self.min_replies}: {cause}"
            )

    def _confirm_frozen(self) -> None:
        """With parameters only guessed, a tensor whose masked entries moved is a buffer or a tied weight's alias."""
        current, mean = self.round, self.round.mean_change()
        masked = {name: frozen for name, frozen in current.frozen.items() if frozen.any()}
        current.frozen = {name: frozen for name, frozen in masked.items() if not mean[name][frozen].any()}
        if masked and not any(mean[name].any() for name in current.frozen) and len(current.frozen) < len(masked):
            raise RunError("the clients trained frozen weights: call fedalign.clients.apply_mask in the ClientApp")


def cohort_size(clients: int, fraction: float) -> int:
    return max(1, int(clients * fraction + 0.5))
