"""A worker process: it reads a call, makes it and writes the result. The embedded engine's calls are here too."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import torch
from flwr.app import ArrayRecord, Context, Error, Message, MessageType, Metadata, RecordDict
from flwr.common.constant import ErrorCode

from fedalign.clients.client_app import app, train_together
from fedalign.clients.messages import array_records, wrap
from fedalign.errors import explain

_POLL_SECONDS = 0.25
_last_records: dict[str, ArrayRecord] = {}


def answer(message: Message) -> Message:
    """The ClientApp's reply to `message`."""
    try:
        return app(message, _context(message))
    except Exception as error:
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, explain(error)), reply_to=message)


def answer_all(batch: Sequence[Message]) -> list[Message]:
    """The replies to a `batch`. Clients that train do so side by side, and their weights stay tensors."""
    if all(message.metadata.message_type == MessageType.TRAIN for message in batch):
        return train_together(batch, _context(batch[0]), wrap, shrinks=True)
    return [answer(message) for message in batch]


def answer_parts(parts: Sequence[tuple[Metadata, dict[str, Any]]]) -> list[Message]:
    """`answer_all` for messages in `parts`, where None stands for the last record that came under that name."""
    batch = []
    for metadata, records in parts:
        content = RecordDict({key: _last_records[key] if record is None else record for key, record in records.items()})
        _last_records.update(array_records(content))
        batch.append(Message(content=content, metadata=metadata))  # type: ignore[call-overload]
    return answer_all(batch)


def serve(tasks: BinaryIO, replies: BinaryIO, parent: int) -> None:
    """Make the calls in `tasks` until `parent` ends. Only the parent can write to that pipe, so unpickling is safe."""
    # Ctrl-C reaches the whole process group; the parent decides what stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(parent)
    torch.set_num_threads(1)
    result: Any = "ready"
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError, KeyboardInterrupt):
        while True:
            sys.stdout.flush()
            pickle.dump(result, replies, protocol=5)
            replies.flush()
            function, argument = pickle.load(tasks)
            result = function(argument)


def end_with_parent(parent: int, end: Callable[[], None] = lambda: os._exit(1)) -> None:
    """Call `end` once `parent` is gone, even if it was killed with no chance to clean up."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        end()

    threading.Thread(target=watch, daemon=True).start()


def _context(message: Message) -> Context:
    return Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
