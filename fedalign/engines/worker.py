"""A worker of the embedded engine: it reads a message, runs the ClientApp and writes the reply."""

import os
import pickle
import signal
import sys
from typing import BinaryIO

import torch
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict

from fedalign.clients.client_app import app
from fedalign.engines.lifetime import end_with_parent
from fedalign.errors import InputError

# Flower's code for an exception in the ClientApp.
CLIENT_FAILED = 2


def answer(message: Message) -> Message:
    context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
    try:
        return app(message, context)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return Message(Error(CLIENT_FAILED, reason), reply_to=message)


def serve(tasks: BinaryIO, replies: BinaryIO, parent: int) -> None:
    """Answer until the parent goes. Only the parent can write to the pipe, so unpickling from it is safe."""
    # Ctrl-C reaches the whole process group; the parent decides what stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(parent)
    torch.set_num_threads(1)
    kept: dict[str, ArrayRecord] = {}
    pickle.dump("ready", replies)
    replies.flush()
    while True:
        try:
            metadata, records = pickle.load(tasks)
        except (EOFError, pickle.UnpicklingError):
            return
        content = RecordDict({key: kept[key] if record is None else record for key, record in records.items()})
        kept |= content.array_records
        pickle.dump(answer(Message(content=content, metadata=metadata)), replies, protocol=5)  # type: ignore[call-overload]
        replies.flush()


if __name__ == "__main__":
    task_pipe, reply_pipe, parent_id = map(int, sys.argv[1:])
    serve(os.fdopen(task_pipe, "rb"), os.fdopen(reply_pipe, "wb"), parent_id)
