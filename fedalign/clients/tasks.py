"""Training: from the messages' records to tasks for the lanes, and from their results to the replies' records."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedalign.clients import messages, scoring
from fedalign.clients.attackers import with_flipped_labels
from fedalign.clients.messages import MethodEntries, State, encode, note_reads, part_record
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import send
from fedalign.fusion.moments import first_examples, input_moments, pack_moments
from fedalign.masks import Anchors, Mask
from fedalign.methods import LocalMethod, ServerContext
from fedalign.runs.experiment import trainable
from fedalign.seeding import numpy_rng
from fedalign.training.lane import LaneResult, LaneTask, MethodTask
from fedalign.training.objectives import tally_means
from fedalign.training.schedules import epoch_steps, workload

Pack = Callable[[State], ArrayRecord]


def train_all(bench: Workbench, contents: Sequence[RecordDict], pack: Pack = encode) -> list[RecordDict]:
    """Train the clients that the messages' `contents` name, side by side. `pack` makes the replies' array records."""
    received = bench.receiver()
    configs = [dict(content[messages.CONFIG].items()) for content in contents]
    tasks = [_task(bench, dict(one.items()), entries, received) for one, entries in zip(contents, configs, strict=True)]
    results = bench.lanes.train(tasks)
    means, hardware = tally_means([trained.tally for trained in results]), {"json": json.dumps(bench.describe())}
    replies = []
    for entries, task, trained, mean in zip(configs, tasks, results, means, strict=True):
        records = _reply_records(bench, entries, task, trained, mean, pack)
        steps = {"steps": task.steps, "eager-steps": trained.eager_steps} if bench.device.type == "cuda" else {}
        records[messages.HARDWARE] = messages.filled(ConfigRecord(), hardware | steps)
        note_reads(records, getattr(task.config, "read", ()))
        replies.append(messages.filled(RecordDict(), records))
    return replies


def _task(
    bench: Workbench, records: dict[str, Any], entries: dict[str, Any], received: Callable[[Any], State]
) -> LaneTask:
    number, methods = entries["server-round"], bench.methods(entries)
    mask, frozen = bench.drawn(sent) if (sent := messages.read_mask(entries)) else (None, {})
    if bench.config.client.independent_init and number == 1:
        weights = _independent_start(bench, entries["client"], mask, methods)
    else:
        weights = bench.global_model(records[messages.ARRAYS], number) | received(records.get(messages.KEPT_LOCAL))
    states = messages.CLIENT_STATE, messages.SERVER_STATE
    return lane_task(
        bench,
        MethodEntries(entries) if methods else entries,
        weights,
        mask=mask,
        frozen=frozen,
        methods=[
            MethodTask(method, *(received(records.get(part_record(key, state))) for state in states))
            for key, method in methods.items()
        ],
        initial_weights=received(records.get(messages.INITIAL)),
        count_activations=entries["count-activations"],
    )


def lane_task(bench: Workbench, entries: dict[str, Any], weights: State, **fields: Any) -> LaneTask:
    """The task, with any further `fields`, of the client and round that `entries` name, starting from `weights`."""
    config, federation = bench.config, bench.experiment.federation
    number, client = entries["server-round"], entries["client"]
    task = federation.task_of(number)
    examples = federation.client_size(client, task)
    steps, batch_size, lr = workload(config.client, examples, entries)

    def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        rng, layout = numpy_rng(config.seed, "batches", number, client), bench.channels_last
        return federation.client_batches(
            client, task, batch_size=batch_size, steps=steps, rng=rng, device=bench.device, channels_last=layout
        )

    counts: list[Tensor] = []

    def class_counts() -> Tensor:
        if not counts:
            counts.append(send(federation.client_class_counts(client, task), bench.device).float())
        return counts[0]

    fields |= {"steps": steps, "epoch_steps": epoch_steps(examples, batch_size), "lr": lr, "config": entries}
    made = LaneTask(config.seed, number, client, examples, weights, batches, class_counts, **fields)
    return with_flipped_labels(made, federation.num_classes) if client in bench.label_flippers else made


def _independent_start(bench: Workbench, client: int, mask: Mask | None, methods: dict[str, LocalMethod]) -> State:
    """The weights that `client` draws under `client.independent_init`, prepared as the server's would have been."""
    bench.load(bench.experiment.initial_state(bench.experiment.seeded_model("client", client)))
    if mask and bench.config.strategy.prune:
        bench.freezer(mask).prune()
    weights = {name: tensor.clone() for name, tensor in bench.model.state_dict().items()}
    if isinstance(mask, Anchors):
        weights = messages.retied(weights | mask.placed(trainable(bench.model)), bench.tied)
    frozen = bench.drawn(mask)[1] if mask and not mask.reverses else {}
    for method in methods.values():
        parameters = {name: weights[name] for name in trainable(bench.model)}
        weights = method.prepare(ServerContext(1, parameters, frozen, {}), weights)
    return weights


def _reply_records(
    bench: Workbench,
    entries: dict[str, Any],
    task: LaneTask,
    trained: LaneResult,
    means: tuple[float, float],
    pack: Pack,
) -> dict[str, Any]:
    """The client's model and metrics, its activation counts and moments, and what its methods keep and send."""
    metrics = {messages.EXAMPLES: task.examples, "train_loss": means[0]}
    if bench.has_accuracy:
        metrics["online_accuracy"] = means[1]
    extras = {messages.ACTIVATIONS: trained.activations} if trained.activations else {}
    for key, outputs in zip(bench.methods(entries), trained.outputs, strict=True):
        named = {messages.CLIENT_STATE: outputs.keep, messages.SENT: outputs.send}
        extras |= {part_record(key, record): tensors for record, tensors in named.items() if tensors is not None}
    if limit := entries.get(messages.MOMENT_EXAMPLES):
        bench.load(trained.weights)
        batches = first_examples(task.batches(limit), min(limit, task.examples))
        extras[messages.MOMENTS] = pack_moments(input_moments(bench.model, batches, only=trainable(bench.model)))
    if entries["score"]:
        bench.load(trained.weights)
        metrics |= scoring.own_metrics(bench, bench.experiment.federation.task_of(task.round))
    records = {messages.ARRAYS: pack(trained.weights), messages.METRICS: messages.filled(MetricRecord(), metrics)}
    return records | {key: pack(tensors) for key, tensors in extras.items()}
