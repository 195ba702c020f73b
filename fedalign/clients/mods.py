"""Flower's client mods, around a client's training."""

from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedalign.clients import messages
from fedalign.clients.entries import NotedEntries, note_reads
from fedalign.errors import RunError
from fedalign.seeding import seeded_globals


def through_mods(
    mods: list[Any], seed: int, message: Message, context: Context, train: Callable[[Message, Context], Message]
) -> Message:
    """The reply to `message` from `train` inside `mods`. Their random draws follow from the round and the client."""
    # A mod may edit what it is given, which other clients' messages share.
    records = {
        key: messages.encoded(record).copy() if isinstance(record, ArrayRecord) else record.copy()
        for key, record in message.content.items()
    }
    entries = NotedEntries(records[messages.CONFIG].items())
    address = "client mods", entries["server-round"], entries["client"]
    records[messages.CONFIG] = noted = ConfigRecord()
    vars(noted)["_data"] = entries
    fresh = Context(context.run_id, context.node_id, context.node_config, RecordDict(), context.run_config)
    app = ClientApp()
    app.train(mods=mods)(train)
    with seeded_globals(seed, *address):
        reply = app(Message(content=RecordDict(records), metadata=message.metadata), fresh)  # type: ignore[call-overload]
    if fresh.state:
        raise RunError(
            f"a client mod keeps {next(iter(fresh.state))!r} in context.state, but any node plays any client, so that "
            "would be lost; keep a client's state with a local method's `end`"
        )
    if reply.has_content():
        note_reads(reply.content, entries.read)
    return reply
