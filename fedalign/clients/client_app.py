"""The one ClientApp. A reply depends on its message alone, so any node can play any client."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from torch import Tensor

from fedalign.clients import messages, scoring, tasks
from fedalign.clients.own_app import answer_roll_call
from fedalign.clients.own_models import own_model, training_loss
from fedalign.clients.uploads import FREE_ONLY, PACKED, RESIDUAL, UploadLayout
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
                _shrink(bench, batch, replies)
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
    """Do one of the server's scoring jobs, answer a sampler, or score the model on the client's own test examples."""
    entries: dict[str, Any] = dict(message.content.config_records[messages.CONFIG])
    states: dict[str, Any] = {key: messages.decode(record) for key, record in message.content.array_records.items()}
    try:
        job_text = entries.get("job") or json.dumps(
            {"kind": "client", "round": entries["server-round"], "client": entries["client"]}
        )
        with single_threaded():
            bench = workbench_for(message, context)
            with seeded_globals(bench.config.seed, "measure", job_text, device=bench.device):
                job = json.loads(job_text)
                state = own_model(bench, job, states[messages.ARRAYS], states.get(messages.KEPT_LOCAL, {}))
                if entries.get("split") == "train":
                    result = training_loss(bench, job["round"], job["client"], state)
                else:
                    result = scoring.measure(bench, job, state, states.get(messages.PATH_END))
    except Exception as error:
        return _failure(message, error)
    if "job" in entries:
        return Message(RecordDict({messages.RESULT: ConfigRecord({"json": json.dumps(result)})}), reply_to=message)
    return Message(RecordDict({messages.METRICS: MetricRecord(result)}), reply_to=message)


def _failure(message: Message, error: Exception) -> Message:
    """Make an error reply with the traceback, which Flower's own error reply lacks on some runtimes."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, explain(error)), reply_to=message)


def _shrink(bench: Workbench, tasks: Sequence[Message], replies: Sequence[Message]) -> None:
    """Edit the `replies` to the training messages `tasks`: drop tied weights' aliases, and pack the parameters."""
    packing, on_device, may_move = bench.packing, bench.receiver(), _may_move_frozen(bench)
    unsure: list[tuple[RecordDict, UploadLayout, Tensor]] = []
    for task, answer in zip(tasks, replies, strict=True):
        entries: Any = task.content[messages.CONFIG]
        if not (packing.codec or entries.get(FREE_ONLY)) or answer.has_error():
            continue
        reply: Any = answer.content
        if bench.tied and messages.ARRAYS in reply:
            reply[messages.ARRAYS] = messages.without_aliases(reply[messages.ARRAYS], bench.tied)
        if not (packing.codec or "mask-seed" in entries):
            continue
        records: dict[str, Any] = dict(task.content.items())
        layout = packing.layout(entries, records.get(messages.KEPT_LOCAL, ()))
        start, weights = records[messages.ARRAYS], reply.get(messages.ARRAYS, {})
        if bench.mods and not _arrays_match(weights, start, "shape"):
            if packing.codec:
                raise RunError("a client mod changed the names or shapes of the reply's arrays, which a codec needs")
        elif packing.codec and layout.size:
            trained, pack = bench.like_weights(messages.decode(weights)), messages.packer_of(weights)
            made = packing.encode(layout, entries, trained, on_device(start), on_device(records.get(RESIDUAL)))
            _replace_parameters(reply, layout, {key: pack(tensors) for key, tensors in made.items()})
        elif layout.is_masked and not may_move:
            _leave_out_frozen(bench, reply, layout)
        elif layout.is_masked and (not bench.mods or _arrays_match(weights, start, "dtype")):
            differs = layout.flat(on_device(weights)) != layout.flat(on_device(start))
            unsure.append((reply, layout, differs.count_nonzero() > layout.free(differs).count_nonzero()))
    # One wait for the device. A client whose frozen entries moved sends them, as the server could not rebuild them.
    moved = torch.stack([flag for *_, flag in unsure]).tolist() if unsure else []
    for (reply, layout, _), has_moved in zip(unsure, moved, strict=True):
        if not has_moved:
            _leave_out_frozen(bench, reply, layout)


def _leave_out_frozen(bench: Workbench, reply: Any, layout: UploadLayout) -> None:
    _replace_parameters(reply, layout, {PACKED: bench.packing.free_entries(layout, reply[messages.ARRAYS])})


def _replace_parameters(reply: Any, layout: UploadLayout, records: dict[str, ArrayRecord]) -> None:
    others = {name: array for name, array in reply[messages.ARRAYS].items() if name not in layout.shapes}
    messages.filled(reply, records | {messages.ARRAYS: messages.filled(ArrayRecord(), others)})


def _arrays_match(weights: Any, start: ArrayRecord, attribute: str) -> bool:
    """Whether `weights` has, for every array in `start`, an array of the same "shape" or "dtype"."""
    return all(getattr(weights.get(name), attribute, None) == getattr(one, attribute) for name, one in start.items())


def _may_move_frozen(bench: Workbench) -> bool:
    """The mask restores the weights after each step, but not after a mod, or a hook that runs outside the steps."""
    editing = [method for method in bench.configured_methods.values() if method.needs.edits_model]
    return bool(bench.mods) or any(one.overrides(hook) for one in editing for hook in ("begin", "end_phase", "end"))
