"""A client's reply: how its records are made, and how they are read and counted. `packing.py` makes them smaller."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedalign.clients import messages
from fedalign.clients.messages import State
from fedalign.clients.uploads.packing import PACKED


class BadReplyError(Exception):
    """The reply is left out of the round, for the reason given."""


@dataclass(frozen=True)
class Upload:
    """What a client sends back after training.

    Attributes:
        weights: Its model.
        examples: Its weight in the mean.
        metrics: Numbers about its training.
        extras: Further tensors by record: activation counts, and what its methods keep and send.
        size: Once decoded, the bytes that a real client would have sent.
    """

    weights: State
    examples: float
    metrics: dict[str, Any]
    extras: dict[str, State]
    size: int = 0


def encode_upload(upload: Upload, pack: Callable[[State], ArrayRecord]) -> dict[str, Any]:
    """On the client: the records of a reply. `pack` makes those that hold arrays."""
    metrics = messages._filled(MetricRecord(), {messages.EXAMPLES: upload.examples, **upload.metrics})
    records = {messages.ARRAYS: pack(upload.weights), messages.METRICS: metrics}
    return records | {key: pack(tensors) for key, tensors in upload.extras.items()}


def decode_upload(
    reply: Message | None,
    keys: tuple[str, str],
    kept_local: Container[str] = (),
    unpack: Callable[[ArrayRecord | None], State] | None = None,
) -> Upload:
    """On the server: what `reply` holds, with its size as it was encoded.

    The simulation carries a client's own state and its `kept_local` weights, but a real client would keep them, so
    they do not count. `keys` name the model's record and the metric that weights it. `unpack` rebuilds the
    parameters that were sent as their free entries, or through a codec.
    """
    if reply is None:
        raise BadReplyError("it did not reply in time")
    if reply.has_error():
        raise BadReplyError(f"it failed: {reply.error.reason}")
    (model_key, weight_key), metrics, records = (
        keys,
        reply_metrics(reply.content),
        messages.array_records(reply.content),
    )
    examples = metrics.pop(weight_key, None)
    if not isinstance(examples, int | float) or not 0 < examples < math.inf:
        raise BadReplyError(f"its MetricRecord needs a positive {weight_key!r}")
    size, rebuilt = _size(records, kept_local), unpack(records.pop(PACKED, None)) if unpack else {}
    try:
        extras = {key: messages.decode(record) for key, record in records.items()}
    except (TypeError, ValueError, EOFError) as error:
        raise BadReplyError(f"its arrays cannot be read: {error}") from None
    weights = extras.pop(model_key if model_key in extras else next(iter(extras), ""), {})
    return Upload(rebuilt | weights, examples, metrics, extras, size)


def reply_metrics(content: RecordDict) -> dict[str, Any]:
    """The entries of all the MetricRecords in a reply's `content`."""
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {key: value for record in records for key, value in record.items()}


def _size(records: Mapping[str, ArrayRecord], kept_local: Container[str]) -> int:
    sent = (
        record for key, record in records.items() if not key.endswith(f"/{messages.CLIENT_STATE}") and key != "kept"
    )
    return sum(messages.record_bytes(record, kept_local) for record in sent)
