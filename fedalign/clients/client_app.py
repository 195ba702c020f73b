"""The one ClientApp. A reply depends on its message alone, so any node can play any client."""

import json
from collections.abc import Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedalign.clients import messages, scoring, tasks
from fedalign.clients.own_app import answer_roll_call
from fedalign.clients.uploads.shrinking import shrink
from fedalign.clients.workbench import Workbench, workbench_for
from fedalign.errors import RunError, explain
from fedalign.seeding import seeded_globals
from fedalign.training.hardware import single_threaded

app = ClientApp()
answer_roll_call(app)


@app.train()
def _train_and_shrink(message: Message, context: Context) -> Message:
    return train_together([message], context, shrinks=True)[0]


def train(message: Message, context: Context) -> Message:
    """The reply to `message`, with whole arrays, for a ClientApp of your own."""
    return train_together([message], context)[0]


def train_together(
    batch: Sequence[Message], context: Context, pack: tasks.Pack = messages.encode, *, shrinks: bool = False
) -> list[Message]:
    """Train the clients of a `batch` of one run's messages side by side, and return their replies.

    `pack` makes the array records. With `shrinks`, a reply leaves out whatever the server can rebuild.
    """
    try:
        with single_threaded():
            bench = workbench_for(batch[0], context)
            if bench.mods:
                # A mod waits for one client's reply, so the clients take turns.
                replies = [_train_inside_mods(bench, message, context) for message in batch]
            else:
                contents = tasks.train_all(bench, [one.content for one in batch], pack)
                replies = [Message(content, reply_to=one) for one, content in zip(batch, contents, strict=True)]
            if shrinks:
                shrink(bench, batch, replies)
    except Exception as error:
        return [_failure(message, error) for message in batch]
    return replies


def _train_inside_mods(bench: Workbench, message: Message, context: Context) -> Message:
    """Train one client inside Flower's client mods, whose random draws follow from the round and the client."""
    # A mod may edit the records, which other clients' messages share.
    records: dict[str, Any] = {
        key: messages.encoded(record).copy() if isinstance(record, ArrayRecord) else record.copy()
        for key, record in message.content.items()
    }
    if bench.tied:
        records[messages.ARRAYS] = messages.filled(ArrayRecord(), bench.with_aliases(records[messages.ARRAYS]))
    entries = messages.NotedEntries(records[messages.CONFIG].items())
    address = "client mods", entries["server-round"], entries["client"]
    records[messages.CONFIG] = noted = ConfigRecord()
    vars(noted)["_data"] = entries
    fresh = Context(context.run_id, context.node_id, context.node_config, RecordDict(), context.run_config)
    inner = ClientApp()

    @inner.train(mods=bench.mods)
    def train_alone(task: Message, context: Context) -> Message:
        return Message(tasks.train_all(bench, [task.content])[0], reply_to=task)

    with seeded_globals(bench.config.seed, *address):
        reply = inner(Message(content=RecordDict(records), metadata=message.metadata), fresh)  # type: ignore[call-overload]
    if fresh.state:
        raise RunError(
            f"a client mod keeps {next(iter(fresh.state))!r} in context.state, but any node plays any client, so that "
            "would be lost; keep a client's state with a local method's `end`"
        )
    if reply.has_content():
        messages.note_reads(reply.content, entries.read)
    return reply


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
    """Make an error reply with the traceback, which Flower's own error reply lacks on some runtimes."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, explain(error)), reply_to=message)
