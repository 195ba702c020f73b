"""The one ClientApp. A reply depends on its message alone, so any node can play any client."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedalign.clients import messages, scoring, tasks
from fedalign.clients.mods import through_mods
from fedalign.clients.own_app import answer_roll_call
from fedalign.clients.uploads.shrinking import shrink
from fedalign.clients.workbench import Workbench, workbench_for
from fedalign.errors import explain
from fedalign.seeding import seeded_globals
from fedalign.training.hardware import single_threaded

app = ClientApp()
answer_roll_call(app)


@app.train()
def _train_and_shrink(message: Message, context: Context) -> Message:
    return train_together([message], context, _shrinks=True)[0]


def train(message: Message, context: Context) -> Message:
    """The reply to `message`, with whole arrays, for a ClientApp of your own."""
    return train_together([message], context)[0]


def train_together(
    batch: Sequence[Message], context: Context, pack: tasks.Pack = messages.encode, *, _shrinks: bool = False
) -> list[Message]:
    """`train` for a `batch` of one run's messages, on as many lanes as there are. `pack` makes array records."""
    try:
        with single_threaded():
            bench = workbench_for(batch[0], context)
            if bench._mods:
                # A mod waits for one client's reply, so the clients take turns.
                alone = partial(_train_alone, bench)
                replies = [through_mods(bench._mods, bench.config.seed, one, context, alone) for one in batch]
            else:
                contents = tasks.train_all(bench, [one.content for one in batch], pack)
                replies = [Message(content, reply_to=one) for one, content in zip(batch, contents, strict=True)]
            if _shrinks:
                shrink(bench, batch, replies)
    except Exception as error:
        return [_failure(message, error) for message in batch]
    return replies


def _train_alone(bench: Workbench, message: Message, context: Context) -> Message:
    return Message(tasks.train(bench, message.content), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Do one of the server's scoring jobs, or else score the model on the client's own test examples."""
    entries: dict[str, Any] = dict(message.content.config_records[messages.CONFIG])
    states: dict[str, Any] = {key: messages.decode(record) for key, record in message.content.array_records.items()}
    try:
        job_text = entries.get("job") or json.dumps(
            {"kind": "client", "round": entries["server-round"], "client": entries["client"]}
        )
        with single_threaded():
            bench = workbench_for(message, context)
            with seeded_globals(bench.config.seed, "measure", job_text, device=bench.device):
                state = states[messages.ARRAYS] | states.get(messages.KEPT_LOCAL, {})
                result = scoring.measure(bench, json.loads(job_text), state, states.get(messages.PATH_END))
    except Exception as error:
        return _failure(message, error)
    if "job" in entries:
        return Message(RecordDict({messages.RESULT: ConfigRecord({"json": json.dumps(result)})}), reply_to=message)
    return Message(RecordDict({messages.METRICS: MetricRecord(result)}), reply_to=message)


def _failure(message: Message, error: Exception) -> Message:
    """Flower's own error reply would not hold the traceback on every runtime."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, explain(error)), reply_to=message)
