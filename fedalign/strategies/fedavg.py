"""FedAvg (McMahan et al., arXiv 1602.05629), and the frame that masks, aggregators and corrections fit into."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedalign import messages
from fedalign.errors import DivergedError, InputError, RunError
from fedalign.masks import Mask
from fedalign.messages import State, decode, encode, record_bytes
from fedalign.seeding import numpy_rng
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.corrections import Correction
from fedalign.strategies.nodes import find_nodes
from fedalign.strategies.updates import NOT_FINITE, BadReplyError, Round, Update, reply_metrics

_logger = logging.getLogger("fedalign")


class FedAvg(Strategy):
    """The mean of the sampled clients' models, weighted by their examples.

    Unlike Flower's own, it samples from `seed`, sums in a fixed order, keeps integer buffers' types, leaves out a
    broken reply, and fails when fewer than `min_replies` are good. A message holds the records "arrays" and "config".

    Args:
        fraction: The share of clients that train each round.
        fraction_evaluate: The share asked to evaluate each round.
        dropout: The chance that a sampled client drops out.
        aggregator: What makes the next model, in place of the mean: an `Aggregator` or any Flower strategy.
        parameter_names: The arrays that train. By default, those of a floating type but for BatchNorm's statistics.
        min_nodes: Wait for this many nodes before the first round, for at most `wait_seconds`.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        fraction: float = 1.0,
        fraction_evaluate: float = 0.0,
        dropout: float = 0.0,
        min_replies: int = 1,
        aggregator: Aggregator | Strategy | None = None,
        parameter_names: Sequence[str] | None = None,
        min_nodes: int = 2,
        wait_seconds: float = 600.0,
    ) -> None:
        if not (0 < fraction <= 1 and 0 <= fraction_evaluate <= 1 and 0 <= dropout < 1 and min_replies >= 1):
            raise InputError("need 0 < fraction ≤ 1, 0 ≤ fraction_evaluate ≤ 1, 0 ≤ dropout < 1 and min_replies ≥ 1")
        self.seed, self.fraction, self.fraction_evaluate = seed, fraction, fraction_evaluate
        self.dropout, self.min_replies = dropout, min_replies
        self.aggregator = (
            FlowerAggregator(aggregator, seed=seed) if isinstance(aggregator, Strategy) else aggregator or Aggregator()
        )
        self.parameter_names, self.min_nodes, self.wait_seconds = parameter_names, min_nodes, wait_seconds
        # fedalign's ServerApp sets the next four. Without sizes, each node is one client.
        self.correction = Correction()
        self.nodes: list[int] = []
        self.client_sizes: Sequence[int] | None = None
        self.on_update: Callable[[Update], None] = lambda update: None
        self.round = Round(0, {}, [], [], [])

    def mask(self, server_round: int) -> Mask | None:
        """The round's mask. Override this for a schedule of your own."""
        return None

    def prepare(self, state: State) -> State:
        """Change the model before a round starts from it. Return `state` itself to leave it as it is."""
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
        start = self.prepare(received)
        arrays = arrays if start is received else encode(start)
        self.round = Round(server_round, start, self.parameters_of(start), cohort, dropped)
        order: dict[str, Any] = {**config, "server-round": server_round, **self.correction.order()}
        if mask := self.mask(server_round):
            order |= messages.mask_entries(mask)
            if not mask.reverses:
                self.round.frozen = mask.frozen({name: start[name] for name in self.round.parameters})
        order |= self.aggregator.begin(self.round)
        shared = {messages.ARRAYS: arrays, **self.correction.shared_records()}
        self.round.bytes_down = len(cohort) * sum(map(record_bytes, shared.values()))
        tasks = (
            self._message(MessageType.TRAIN, client, shared | self.correction.client_records(client), order)
            for client in cohort
        )
        # Each may carry its client's own state, so fedalign's ServerApp takes them one at a time.
        # Anyone else may go through them twice, as Flower's deployment Grid does.
        read_once = self.client_sizes is not None and type(self).configure_train is FedAvg.configure_train
        return tasks if read_once else list(tasks)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        current = self.round
        for client, reply in self._in_order(replies):
            try:
                if reply is None:
                    raise BadReplyError("it did not reply in time")
                update = current.read(client, reply)
            except BadReplyError as error:
                current.rejected[client] = str(error)
                continue
            current.bytes_up += sum(map(record_bytes, reply.content.array_records.values()))
            current.add(update)
            self.aggregator.add(update)
            self.correction.add(update)
            self.on_update(update)
        self._check_replies()

        if self.parameter_names is None:
            self._confirm_frozen()
        state = current.typed(self.correction.finish(self.aggregator.finish(current)))
        for name, frozen in current.frozen.items():
            state[name] = torch.where(frozen, current.start[name], state[name])
        if not all(state[name].sum().isfinite() for name in current.parameters):
            raise DivergedError(f"the model diverged in round {server_round}; try a lower rate")
        return encode(state), MetricRecord(dict(current.mean_metrics()))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        clients = (
            self._sample(grid, self.fraction_evaluate, "evaluators", server_round) if self.fraction_evaluate else []
        )
        order = {**config, "server-round": server_round}
        return [self._message(MessageType.EVALUATE, client, {messages.ARRAYS: arrays}, order) for client in clients]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        answered = list(replies)
        good = sorted((reply for reply in answered if reply.has_content()), key=_content_order)
        if len(good) < len(answered):
            _logger.warning("Round %d: %d clients failed to evaluate", server_round, len(answered) - len(good))
        return aggregate_metricrecords([reply.content for reply in good], messages.EXAMPLES) if good else None

    def parameters_of(self, state: State) -> list[str]:
        if self.parameter_names is not None:
            return list(self.parameter_names)
        statistics = ("running_mean", "running_var")
        return [name for name, tensor in state.items() if tensor.is_floating_point() and not name.endswith(statistics)]

    def _sample(self, grid: Grid, fraction: float, purpose: str, server_round: int) -> list[int]:
        if not self.nodes:
            samples = self.fraction < 1 or self.dropout > 0 or 0 < self.fraction_evaluate < 1
            self.nodes = find_nodes(grid, self.min_nodes, self.wait_seconds, roll_call=samples)
        clients = len(self.nodes if self.client_sizes is None else self.client_sizes)
        rng = numpy_rng(self.seed, purpose, server_round)
        return sorted(rng.choice(clients, cohort_size(clients, fraction), replace=False).tolist())

    def _drops_out(self, server_round: int, client: int) -> bool:
        return self.dropout > 0 and numpy_rng(self.seed, "drop-out", server_round, client).random() < self.dropout

    def _message(self, kind: str, client: int, records: dict[str, ArrayRecord], order: dict[str, Any]) -> Message:
        content = RecordDict({**records, messages.CONFIG: ConfigRecord({**order, "client": client})})
        # Flower copies the group to the reply, even to an error, so it tells whose reply that is.
        return Message(content, self.nodes[client % len(self.nodes)], kind, group_id=self._group(client))

    def _group(self, client: int) -> str:
        return f"{self.round.number}/{client}"

    def _in_order(self, replies: Iterable[Message]) -> Iterator[tuple[int, Message | None]]:
        """Each client with its reply, by (−examples, client), holding back only replies that come early."""
        cohort, waiting, unread = self.round.cohort, {}, iter(replies)
        if self.client_sizes is None:
            waiting = {reply.metadata.group_id: reply for reply in unread}
            cohort = sorted(cohort, key=lambda client: _content_order(waiting.get(self._group(client))))
        for client in cohort:
            while self._group(client) not in waiting and (reply := next(unread, None)) is not None:
                waiting[reply.metadata.group_id] = reply
            yield client, waiting.pop(self._group(client), None)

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


def _content_order(reply: Message | None) -> tuple[float, list[bytes], str]:
    """An order that depends on neither arrival nor Flower's random node ids."""
    if reply is None or reply.has_error():
        return 0, [], ""
    metrics = reply_metrics(reply.content)
    examples = metrics.get(messages.EXAMPLES)
    arrays = [array.data for record in reply.content.array_records.values() for array in record.values()]
    return -examples if isinstance(examples, int | float) else 0, arrays, repr(metrics)
