"""Read a round's replies, check them, and turn the good ones into updates."""

import math
import pickle
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from flwr.app import Message, MetricRecord, RecordDict
from torch import Tensor

from fedalign.clients import messages
from fedalign.clients.messages import State
from fedalign.clients.uploads import PACKED
from fedalign.errors import RunError
from fedalign.strategies.parts import UpdateStep
from fedalign.strategies.updates import Round, Update, square_norms, widened
from fedalign.training.foreach import map_all
from fedalign.util.cgroups import memory_bytes

NOT_FINITE = "its update is not finite"
# The most replies, and bytes of their deltas, that a GPU checks with one read-back.
_GROUP, _GROUP_BYTES = 256, 1 << 28
# The most bytes of updates that wait on a GPU.
_WAITING_BYTES = 1 << 30


class BadReplyError(Exception):
    """The reply is left out of the round, for the reason given."""


@dataclass(frozen=True)
class Upload:
    """What a client sent back after training, not yet checked.

    Attributes:
        weights: Its model.
        examples: Its weight in the mean.
        metrics: Numbers about its training.
        extras: Further tensors by record: activation counts, and what its methods keep and send.
        size: The bytes that a real client would have sent.
    """

    weights: State
    examples: float
    metrics: dict[str, Any]
    extras: dict[str, State]
    size: int


def read_upload(
    current: Round, client: int, reply: Message | None, keys: tuple[str, str], uncounted: Mapping[str, Container[str]]
) -> Upload:
    """Decode the `reply` of `client` in the `current` round, and rebuild whatever the client left out.

    `keys` name the model's record and the metric that weights it. `uncounted` is as in `messages.travelling_bytes`.
    """
    if reply is None:
        raise BadReplyError("it did not reply in time")
    if reply.has_error():
        raise BadReplyError(f"it failed: {reply.error.reason}")
    model_key, weight_key = keys
    metrics, records = reply_metrics(reply.content), messages.array_records(reply.content)
    examples = metrics.pop(weight_key, None)
    if not isinstance(examples, int | float) or not 0 < examples < math.inf:
        raise BadReplyError(f"its MetricRecord needs a positive {weight_key!r}")
    size, rebuilt = sum(messages.travelling_bytes(key, one, uncounted) for key, one in records.items()), State()
    if packing := current.setup.packing:
        start = current.own_start(client) if current.own_start and PACKED in records else current.start
        rebuilt = packing.unpack(client, current.sent[client], start, current.kept_local, records.pop(PACKED, None))
    try:
        extras = {key: messages.decode(record) for key, record in records.items()}
    except (TypeError, ValueError, EOFError) as error:
        raise BadReplyError(f"its arrays cannot be read: {error}") from None
    weights = rebuilt | extras.pop(model_key if model_key in extras else next(iter(extras), ""), {})
    return Upload(messages.retied(weights, current.setup.tied), examples, metrics, extras, size)


def reply_metrics(content: RecordDict) -> dict[str, Any]:
    """The entries of all the MetricRecords in a reply's `content`."""
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {key: value for record in records for key, value in record.items()}


def accepted_updates(current: Round, uploads: Iterable[tuple[int, Upload | BadReplyError]]) -> Iterator[Update]:
    """Yield the update of each good upload. Any other upload goes to `current.rejected`."""
    checker, unread = _Checker(current), iter(uploads)
    while group := dict(islice(unread, 1 if checker.on_cpu else max(1, min(_GROUP, _GROUP_BYTES // checker.size)))):
        for client, update in checker.check(group).items():
            if isinstance(update, Update):
                current.uploads[client] = group[client].size  # type: ignore[union-attr]
                yield update
            else:
                current.rejected[client] = str(update)


class LookAhead:
    """Yields the `updates` one at a time, and reads ahead only if a method asks for `current.all_examples`."""

    def __init__(self, current: Round, updates: Iterator[Update]) -> None:
        self._round, self._updates, self._total = current, updates, 0.0
        current.all_examples = self._all_examples

    def __iter__(self) -> Iterator[Update]:
        while (update := next(self._updates, None)) is not None:
            yield update
        self._round.all_examples = lambda: self._round.examples

    def _all_examples(self) -> float:
        """The examples of all accepted updates. A later reply may yet be refused, so this waits for all of them."""
        if not self._total:
            start = widened(list(self._round.start.values()))
            budget = memory_bytes() // 8 if start[0].device.type == "cpu" else _WAITING_BYTES
            self._total, rest = self._round.examples, self._updates
            # An update holds a model and its delta.
            held = list(islice(rest, budget // (2 * sum(tensor.nbytes for tensor in start))))
            self._total += sum(update.examples for update in held)
            file, spilt = tempfile.SpooledTemporaryFile(1), 0  # noqa: SIM115  (closed once it is read)
            for update in rest:
                pickle.dump(update, file)
                self._total, spilt = self._total + update.examples, spilt + 1

            def waiting() -> Iterator[Update]:
                with file:
                    yield from held
                    file.seek(0)
                    yield from (pickle.load(file) for _ in range(spilt))

            self._updates = waiting()
        return self._total


class ConfirmFrozen(UpdateStep):
    """In a ServerApp that lists no parameters, checks the guess at them, and that the clients obeyed the mask.

    A tensor whose masked entries moved is a buffer or a tied weight's alias, so its entries are not restored.
    """

    def release(self, current: Round) -> Round:
        mean, masked = current.mean_change(), {name: frozen for name, frozen in current.frozen.items() if frozen.any()}
        current.frozen = {name: frozen for name, frozen in masked.items() if not mean[name][frozen].any()}
        if len(current.frozen) < len(masked) and not any(mean[name].any() for name in current.frozen):
            raise RunError("the clients trained frozen weights: call fedalign.clients.apply_mask in the ClientApp")
        return current


class _Checker:
    """Refuses an upload that does not fit the `current` round's model, or is not finite."""

    def __init__(self, current: Round) -> None:
        self._start, self._parameters = current.start, current.parameters
        self._widened = widened(list(current.start.values()))
        self._device = self._widened[0].device
        self.on_cpu, self.size = self._device.type == "cpu", 1 + sum(tensor.nbytes for tensor in self._widened)

    def check(self, uploads: dict[int, Upload | BadReplyError]) -> dict[int, Update | BadReplyError]:
        """Each client's update, or the reason why it has none. The device is read back once for all the clients."""
        fitting = {client: one for client, one in uploads.items() if isinstance(one, Upload) and not self._misfit(one)}
        models = {client: self._here(upload.weights) for client, upload in fitting.items()}
        deltas = {client: self._delta(model) for client, model in models.items()}
        squares = iter(square_norms([tensor for delta in deltas.values() for tensor in delta.values()]))
        extras = {client: {key: self._here(one) for key, one in fitting[client].extras.items()} for client in fitting}
        all_sound = all_finite([tensor for records in extras.values() for tensor in _must_be_finite(records)])

        checked: dict[int, Update | BadReplyError] = {}
        for client, upload in uploads.items():
            if client not in fitting or not isinstance(upload, Upload):
                checked[client] = BadReplyError(self._misfit(upload)) if isinstance(upload, Upload) else upload
                continue
            model, delta = models[client], deltas[client]
            square_of = dict(zip(delta, squares, strict=False))
            infinite = [name for name, square in square_of.items() if not math.isfinite(square)]
            # A constant buffer may hold −inf, as an attention mask does.
            moved = (name in self._parameters or not model[name].equal(self._start[name]) for name in infinite)
            if any(moved) or not (all_sound or all_finite(_must_be_finite(extras[client]))):
                checked[client] = BadReplyError(NOT_FINITE)
                continue
            for name in infinite:
                delta[name].zero_()
            square_norm = sum(square_of[name] for name in self._parameters)
            checked[client] = Update(client, upload.examples, model, delta, square_norm, upload.metrics, extras[client])
        return checked

    def _misfit(self, upload: Upload) -> str:
        if odd := upload.weights.keys() ^ self._start.keys():
            return f"its tensors differ from the model's, as in {min(odd)!r}"
        for name, tensor in upload.weights.items():
            if tensor.shape != self._start[name].shape:
                return f"its {name} has shape {tuple(tensor.shape)}, not {tuple(self._start[name].shape)}"
        return ""

    def _delta(self, model: State) -> State:
        ends = widened([model[name] for name in self._start])
        return dict(zip(self._start, map_all(torch._foreach_sub, ends, self._widened), strict=True))

    def _here(self, state: State) -> State:
        return {name: one if one.device == self._device else one.to(self._device) for name, one in state.items()}


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether every entry of `tensors` is finite, with one wait for their device."""
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def _must_be_finite(extras: dict[str, State]) -> list[Tensor]:
    # A user's method may well keep −inf, as the logarithm of a zero count.
    return [tensor for key, extra in extras.items() if not key.startswith("local.") for tensor in extra.values()]
