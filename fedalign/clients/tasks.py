"""Training: from the messages' records to tasks for the lanes, and from their results to the replies' records."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedalign import messages
from fedalign.clients import scoring
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import send
from fedalign.experiment import trainable
from fedalign.messages import State, decode, encode, slot_record
from fedalign.methods import ServerContext
from fedalign.seeding import numpy_rng
from fedalign.training.lane import MethodTask, Task, Trained
from fedalign.training.tally import _means_of

Pack = Callable[[State], ArrayRecord]


def train(bench: Workbench, content: RecordDict) -> RecordDict:
    """Train on `bench` the client that a message's `content` names. Returns the reply's."""
    return train_all(bench, [content])[0]


def train_all(bench: Workbench, contents: Sequence[RecordDict], pack: Pack = encode) -> list[RecordDict]:
    """As `train` for each of `contents`, side by side. `pack` makes the replies' array records."""
    placed: dict[int, State] = {}

    def received(content: RecordDict, key: str) -> State:
        """A record on the device. One that the messages share is moved once."""
        record: Any = content.get(key)
        if record is not None and id(record) not in placed:
            placed[id(record)] = bench.like_weights(decode(record))
        return placed.get(id(record), {})

    tasks = [_task(bench, content, received) for content in contents]
    results = bench.lanes.train(tasks)
    means = _means_of([trained.tally for trained in results]) if results else []
    return [_reply(bench, *parts, pack) for parts in zip(tasks, results, means, strict=True)]


def _task(bench: Workbench, content: RecordDict, received: Callable[[RecordDict, str], State]) -> Task:
    config, federation = bench.config, bench.experiment.federation
    entries: dict[str, Any] = dict(content[messages.CONFIG].items())
    number, client = entries["server-round"], entries["client"]
    task = federation.task_of(number)
    mask, frozen = bench.drawn(sent) if (sent := messages.read_mask(entries)) else (None, {})
    if config.client.independent_init and number == 1:
        bench.load(bench.experiment.seeded_model("client", client).state_dict())
        if mask and config.strategy.prune:
            bench.freezer(mask).prune()
        weights = {name: tensor.clone() for name, tensor in bench.model.state_dict().items()}
        # These weights have not passed through the server.
        for method in bench.methods(entries).values():
            trainable_weights = {name: weights[name] for name in trainable(bench.model)}
            held = frozen if mask and not mask.reverses else {}
            weights = method.prepare(ServerContext(number, trainable_weights, held, {}), weights)
    else:
        weights = bench.check(received(content, messages.ARRAYS)) | received(content, messages.KEPT_LOCAL)

    def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        return federation.client_batches(
            client,
            task,
            batch_size=config.client.batch_size,
            steps=steps,
            rng=numpy_rng(config.seed, "batches", number, client),
            device=bench.device,
            channels_last=bench.channels_last,
        )

    @cache
    def class_counts() -> Tensor:
        return send(federation.client_class_counts(client, task), bench.device).float()

    examples = federation.client_size(client, task)
    states = messages.CLIENT_STATE, messages.SERVER_STATE
    return Task(
        config.seed,
        number,
        client,
        examples,
        weights,
        batches,
        class_counts,
        steps=config.client.steps or config.client.epochs * math.ceil(examples / config.client.batch_size),
        lr=entries["lr"],
        mask=mask,
        frozen=frozen,
        methods=[
            MethodTask(method, *(received(content, slot_record(slot, key)) for key in states))
            for slot, method in bench.methods(entries).items()
        ],
        initial_weights=received(content, messages.INITIAL),
        count_activations=entries["count-activations"],
        config=entries,
    )


def _reply(bench: Workbench, task: Task, trained: Trained, means: tuple[float, float], pack: Pack) -> RecordDict:
    loss, accuracy = means
    metrics = MetricRecord({messages.EXAMPLES: task.examples, "train_loss": loss, "online_accuracy": accuracy})
    reply = RecordDict({messages.ARRAYS: pack(trained.weights), messages.METRICS: metrics})
    steps = {"steps": task.steps, "eager-steps": trained.eager_steps} if bench.device.type == "cuda" else {}
    reply[messages.HARDWARE] = ConfigRecord({"json": json.dumps(bench.describe()), **steps})
    if trained.activations:
        reply[messages.ACTIVATIONS] = pack(trained.activations)
    for slot, outputs in zip(bench.methods(task.config), trained.outputs, strict=True):
        for key, tensors in zip(messages.reply_records(slot), (outputs.keep, outputs.send), strict=True):
            if tensors is not None:
                reply[key] = pack(tensors)
    if task.config["score"]:
        bench.load(trained.weights)
        metrics.update(scoring.own_metrics(bench, bench.experiment.federation.task_of(task.round)))
    return reply
