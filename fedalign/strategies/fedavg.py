"""FedAvg (McMahan et al., arXiv 1602.05629): the round of `round.py` as a Flower strategy."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedalign.clients import messages
from fedalign.clients.messages import State, decode, encode
from fedalign.errors import InputError, RunError
from fedalign.masks import Mask
from fedalign.strategies.accepting import BadReplyError, ConfirmFrozen, Upload, read_upload, reply_metrics
from fedalign.strategies.aggregators import Aggregator, FlowerAggregator
from fedalign.strategies.barrier_report import BarrierReport
from fedalign.strategies.lora import with_frozen_factors
from fedalign.strategies.nodes import find_nodes, follow_nodes
from fedalign.strategies.parts import CohortRequest, Protocol, Sampler, UpdateStep, draw_clients
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.round import Parts, apply, plan
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import ClientSetup, Round, ServerState
from fedalign.training.needs import Needs, Part

Combine = Callable[[list[RecordDict], str], MetricRecord]


@dataclass(frozen=True, kw_only=True)
class FlowerOptions:
    """The arguments of Flower's own FedAvg, which mean the same here. `train_metrics_aggr_fn` gets no arrays."""

    fraction_train: float | None = None
    min_train_nodes: int | None = None
    min_evaluate_nodes: int = 1
    min_available_nodes: int | None = None
    weighted_by_key: str = messages.EXAMPLES
    arrayrecord_key: str = messages.ARRAYS
    configrecord_key: str = messages.CONFIG
    train_metrics_aggr_fn: Combine | None = None
    evaluate_metrics_aggr_fn: Combine | None = None

    def sample_size(self, clients: int, nearest: int, *, to_train: bool) -> int:
        """How many of the `clients` to ask. `nearest` is their share, rounded to the nearest count."""
        if to_train and self.fraction_train is not None:
            # Flower rounds down, and takes at least two.
            nearest = max(int(clients * self.fraction_train), 2 if self.min_train_nodes is None else 1)
        return min(clients, max(nearest, (self.min_train_nodes or 1) if to_train else self.min_evaluate_nodes))

    def combine_evaluations(self, contents: list[RecordDict]) -> MetricRecord:
        return (self.evaluate_metrics_aggr_fn or aggregate_metricrecords)(contents, self.weighted_by_key)


class FedAvg(Part, Strategy):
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
        sampler: Who trains, in place of a uniform sample.
        update_steps: What is done to the updates, in order, before they are aggregated.
        protocol: Which updates meet, and when. By default a round waits for its whole cohort.
        aggregator: What makes the next model, in place of the mean: an `Aggregator` or any Flower strategy.
        parameter_names: The arrays that train. By default, those of a floating type but for BatchNorm's statistics.
        min_nodes: Wait for this many nodes before the first round, for at most `wait_seconds`.
        roll_call: Ask each node for its `partition-id`, which `answer_roll_call` gives, and number the clients by it.
            Flower's simulation needs no roll call.
        report: A `BarrierReport`, which measures each round in a ServerApp of your own.
        local_methods: The servers' halves of the local methods. Only fedalign's own ClientApp runs them.
        kept: The weights that stay on the clients, for fedalign's own ClientApp.
        client_setup: What fedalign's own ClientApp is told of the run.
        **flower: The other arguments of Flower's own FedAvg, such as `fraction_train` and `evaluate_metrics_aggr_fn`.
    """

    needs = Needs(private=True)

    def __init__(
        self,
        *,
        seed: int = 0,
        fraction: float = 1.0,
        fraction_evaluate: float = 0.0,
        dropout: float = 0.0,
        min_replies: int | None = None,
        sampler: Sampler | None = None,
        update_steps: Sequence[UpdateStep] = (),
        protocol: Protocol | None = None,
        aggregator: Aggregator | Strategy | None = None,
        parameter_names: Sequence[str] | None = None,
        min_nodes: int = 2,
        wait_seconds: float = 600.0,
        roll_call: bool = False,
        report: BarrierReport | None = None,
        local_methods: Sequence[ServerHalf] = (),
        kept: KeptLocal | None = None,
        client_setup: ClientSetup | None = None,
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
        self.sampler, self.update_steps, self.protocol = sampler or Sampler(), [*update_steps], protocol or Protocol()
        self.local_methods, self.kept = [*local_methods], kept or KeptLocal()
        self.client_setup = client_setup or ClientSetup()
        self.aggregator = (
            FlowerAggregator(aggregator, seed=seed) if isinstance(aggregator, Strategy) else aggregator or Aggregator()
        )
        self.parameter_names, self.min_nodes, self.wait_seconds = parameter_names, min_nodes, wait_seconds
        self.roll_call, self.report = roll_call, report
        self.round = Round(0, {}, [], [], [])
        self.nodes: list[int] = []
        self.client_sizes: Sequence[int] | None = None
        """Each client's examples, where any node can play any client. Without them, each node is one client."""
        self.send: Callable[[Iterable[Message]], Iterable[Message]] | None = None
        """Carries a sampler's poll in place of the grid, in fedalign's own runs."""
        self._pack: Callable[[State], ArrayRecord] = encode

    @property
    def round_parts(self) -> Parts:
        """What the round calls. It is read anew each time, since a subclass may replace any attribute."""
        steps = self.update_steps if self.parameter_names is not None else [ConfirmFrozen(), *self.update_steps]
        prepare = self._prepare_a_copy if self.needs.edits_model else self.prepare
        methods, setup = self.local_methods, self.client_setup
        return Parts(
            self.sampler, steps, self.protocol, self.aggregator, methods, self.kept, prepare, self._mask_of, setup
        )

    def mask(self, server_round: int) -> Mask | None:
        """The mask of `server_round`, which counts from 1. Override this for a schedule of your own."""
        return None

    def prepare(self, state: State) -> State:
        """Change the model, once before each round. Return `state` itself to leave it as it is."""
        return state

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> fraction %s, seed %s, mask %s", self.fraction, self.seed, self.mask(1))

    def start(self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **kwargs: Any) -> Result:
        """Flower's own `start`, which then has any `report` write its page."""
        with self.report.recording(num_rounds) if self.report else nullcontext():
            return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """`plan`, as a message for each client."""
        self._pack, model, clients = messages.packer_of(arrays), decode(arrays), self._count_clients(grid)
        state = ServerState(server_round, model, self.parameters_of(model), self.client_sizes)
        count = self.flower.sample_size(clients, cohort_size(clients, self.fraction), to_train=True)
        polled: dict[int, int] = {}
        poll = partial(self._poll, arrays, {**config, "server-round": server_round}, grid, polled)
        request = CohortRequest(self.seed, range(clients), count, self.dropout, poll, polled)
        current, tasks = plan(self.round_parts, state, request, dict(config.items()))
        if not current.cohort:
            return []
        start = arrays if current.start is model else self._pack(current.start)
        if self.client_setup.tied and not self.needs_whole_arrays:
            start = messages.without_aliases(start, self.client_setup.tied)
        shared = {self.flower.arrayrecord_key: start} | {key: self._pack(one) for key, one in current.broadcast.items()}
        self.count_downloads({client: (shared, entries) for client, entries in current.sent.items()})
        sent = self._messages(MessageType.TRAIN, shared, tasks)
        # A message may carry its client's own state, so fedalign's ServerApp takes them one at a time.
        # Any other caller may go through them twice, as Flower's deployment Grid does.
        return list(sent) if self.client_sizes is None or self.edits_messages else sent

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """`apply`, on the replies in a fixed order."""
        current, combine, reported = self.round, self.flower.train_metrics_aggr_fn, {}
        keys, uncounted = (self.flower.arrayrecord_key, self.flower.weighted_by_key), self._uncounted_arrays()

        def uploads() -> Iterator[tuple[int, Upload | BadReplyError]]:
            for client, reply in self._in_order(replies):
                if combine and reply is not None and reply.has_content():
                    reported[client] = RecordDict({**reply.content.metric_records, **reply.content.config_records})
                try:
                    yield client, read_upload(current, client, reply, keys, uncounted)
                except BadReplyError as error:
                    yield client, error

        if self.report:
            self.report.begin(self, current)
        state = apply(self.round_parts, current, uploads(), self.required_replies)
        if self.report:
            self.report.end(self, current, state)
        model = self._pack(state)
        accepted = [content for client, content in reported.items() if client not in current.rejected]
        if combine and accepted:
            return model, combine(accepted, self.flower.weighted_by_key)
        return model, MetricRecord(dict(current.mean_metrics()))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        asked: dict[int, dict[str, Any]] = {}
        if evaluator := self._evaluator():
            asked = evaluator.evaluation_entries(server_round, arrays, len(self.client_sizes or self.nodes))
        elif self.fraction_evaluate:
            clients = self._count_clients(grid)
            count = self.flower.sample_size(clients, cohort_size(clients, self.fraction_evaluate), to_train=False)
            asked = {client: {} for client in draw_clients(self.seed, "evaluators", server_round, clients, count)}
        entries = {**config, "server-round": server_round}
        tasks = [
            (client, entries | added, {messages.KEPT_LOCAL: kept} if (kept := self.kept.of(client)) else {})
            for client, added in asked.items()
        ]
        return list(self._messages(MessageType.EVALUATE, {self.flower.arrayrecord_key: arrays}, tasks))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        answered = list(replies)
        good = sorted((reply for reply in answered if reply.has_content()), key=self._content_order)
        if len(good) < len(answered):
            failed = len(answered) - len(good)
            logging.getLogger("fedalign").warning("Round %d: %d clients failed to evaluate", server_round, failed)
        good = [reply for reply in good if reply_metrics(reply.content).get(self.flower.weighted_by_key) != 0]
        if evaluator := self._evaluator():
            by_client = {_client_of(reply): reply.content for reply in good}
            return evaluator.combine_evaluations(server_round, by_client)
        return self.flower.combine_evaluations([reply.content for reply in good]) if good else None

    def parameters_of(self, state: State) -> list[str]:
        """The names in `state` that train."""
        if self.parameter_names is not None:
            return list(self.parameter_names)
        statistics = ("running_mean", "running_var")
        return [name for name, tensor in state.items() if tensor.is_floating_point() and not name.endswith(statistics)]

    def fixed_entries(self, state: State) -> State:
        """True for the entries of `state` that no round ever trains, which a reset must leave alone too."""
        return {}

    def check_parameters(self, parameters: list[str]) -> None:
        """Refuse, before any training, a setting that does not fit a model with these `parameters`."""

    def count_downloads(self, sent: dict[int, tuple[Any, Any]]) -> None:
        """Note the bytes of the arrays and listed masks in each client's message, given as its records and entries."""
        # A polled client keeps the model that it scored, so that model counts once.
        uncounted, sizes, downloads = self._uncounted_arrays(), dict[int, int](), dict(self.round.polled)
        for client, (records, entries) in sent.items():
            downloads[client] = sum(map(len, entries.get("mask-bits", ())))
            for key, record in messages.array_records(records).items():
                if id(record) not in sizes:
                    sizes[id(record)] = messages.travelling_bytes(key, record, uncounted)
                downloads[client] += sizes[id(record)]
        self.round.downloads = downloads

    @property
    def required_replies(self) -> int | None:
        """`min_replies`, or None if it was never set."""
        return None if self._allows_empty_rounds and self.min_replies == 1 else self.min_replies

    @property
    def edits_messages(self) -> bool:
        """Whether a subclass overrides `configure_train`."""
        return type(self).configure_train is not FedAvg.configure_train

    @property
    def needs_whole_arrays(self) -> bool:
        """Whether a subclass may change the weights in a message, or read those in a reply."""
        return self.edits_messages or type(self).aggregate_train is not FedAvg.aggregate_train

    def _poll(
        self, arrays: ArrayRecord, config: dict[str, Any], grid: Grid, polled: dict[int, int], clients: Sequence[int]
    ) -> dict[int, float]:
        """`CohortRequest.poll`, which notes in `polled` the bytes that it sends."""
        entries, size = (
            config | {"split": "train"},
            messages.record_bytes(arrays, {*self.kept.names, *self.client_setup.tied}),
        )
        polled |= dict.fromkeys(map(int, clients), size)
        tasks = (
            (client, entries, {messages.KEPT_LOCAL: kept} if (kept := self.kept.of(client)) else {})
            for client in map(int, clients)
        )
        sent = self._messages(MessageType.EVALUATE, {self.flower.arrayrecord_key: arrays}, tasks)
        replies = self.send(sent) if self.send else grid.send_and_receive(list(sent), timeout=self.wait_seconds)
        answered = {_client_of(reply): reply_metrics(reply.content) for reply in replies if reply.has_content()}
        if any("loss" not in metrics for metrics in answered.values()):
            raise RunError('the sampler polls clients, so the ClientApp must answer an evaluation with a metric "loss"')
        return {client: answered[client]["loss"] for client in sorted(answered)}

    def _uncounted_arrays(self) -> dict[str, Container[str]]:
        """By record, the arrays that a real federation would not send: kept-local weights and tied aliases."""
        kept = self.round.kept_local
        updates = [half.storage_key for half in self.local_methods if half.method.sends_updates]
        records = [messages.MOMENTS, *(messages.part_record(key, messages.SENT) for key in updates)]
        return {**dict.fromkeys(records, kept), messages.ARRAYS: kept | self.client_setup.tied.keys()}

    def _prepare_a_copy(self, model: State) -> State:
        # The last round's records still share the model's memory, and `prepare` may keep what it returns.
        prepared = self.prepare({name: tensor.clone() for name, tensor in model.items()})
        return {name: tensor.detach().clone() for name, tensor in prepared.items()}

    def _mask_of(self, current: Round) -> Mask | None:
        # From here on, an override finds the new round in `self.round`.
        self.round = current
        return with_frozen_factors(self.mask(current.number), self.local_methods, current)

    def _evaluator(self) -> Any:
        """The aggregator, if it chooses the clients that evaluate, as a wrapped Flower strategy may."""
        return self.aggregator if getattr(self.aggregator, "evaluates", False) else None

    def _count_clients(self, grid: Grid) -> int:
        if not self.nodes:
            samples = self.fraction < 1 or self.dropout > 0 or 0 < self.fraction_evaluate < 1
            self.nodes = find_nodes(grid, self.min_nodes, self.wait_seconds, roll_call=self.roll_call, samples=samples)
        elif self.client_sizes is None:
            self.nodes = follow_nodes(grid, self.nodes, self.flower.min_available_nodes or 1, self.wait_seconds)
        return len(self.nodes if self.client_sizes is None else self.client_sizes)

    def _messages(
        self, kind: str, shared: dict[str, ArrayRecord], tasks: Iterable[tuple[int, dict[str, Any], dict[str, State]]]
    ) -> Iterator[Message]:
        """A message for each task, with the `shared` records, and a config and any further records of its own."""
        last, checked = None, ConfigRecord()
        for client, entries, state in tasks:
            # Most clients get the same entries, which Flower then checks once.
            if entries is not last:
                last, checked = entries, _config_record(entries)
            records: dict[str, Any] = shared | {key: self._pack(tensors) for key, tensors in state.items()}
            records[self.flower.configrecord_key] = messages.filled(checked.copy(), {"client": client})
            # Flower copies the group to the reply, even to an error, so it tells whose reply that is.
            node = self.nodes[client % len(self.nodes)]
            yield Message(messages.filled(RecordDict(), records), node, kind, group_id=self._group(client))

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


def cohort_size(clients: int, fraction: float) -> int:
    """Round that `fraction` of the `clients` to the nearest count, but at least 1."""
    return max(1, int(clients * fraction + 0.5))


def _client_of(reply: Message) -> int:
    return int(reply.metadata.group_id.rpartition("/")[2])


def _config_record(entries: dict[str, Any]) -> ConfigRecord:
    record = ConfigRecord()
    for key, value in entries.items():
        try:
            record[key] = value
        except TypeError:
            raise RunError(
                f"a message cannot carry config[{key!r}] = {value!r}: use a number, text, bytes or a list"
            ) from None
    return record
