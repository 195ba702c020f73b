"""A round's replies: each is checked, added to the weighted mean and dropped."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from flwr.app import Message, MetricRecord, RecordDict
from torch import Tensor

from fedalign import messages
from fedalign._foreach import apply_all, map_all
from fedalign.masks import Mask
from fedalign.messages import State, decode

NOT_FINITE = "its update is not finite"
# The most replies, and bytes of their deltas, that a GPU checks together.
_GROUP, _GROUP_BYTES = 256, 1 << 28


class BadReplyError(Exception):
    """The reply is left out of the round, for the reason given."""


@dataclass(frozen=True)
class Update:
    """An accepted reply."""

    client: int
    examples: float
    state: State
    """The client's model. Read it only: it shares the message's memory."""
    change: State
    """The delta: that model less the one that the round started from."""
    square_norm: float
    """Of the change in the parameters."""
    metrics: dict[str, Any]
    extras: dict[str, State]
    """The reply's other array records."""


@dataclass
class Round:
    """One round, as the server knows it so far."""

    number: int
    start: State
    parameters: list[str]
    """The names in `start` that train; the rest are buffers."""
    cohort: list[int]
    dropped: list[int]
    frozen: State = field(default_factory=dict)
    """True for the entries that no client trains in this round."""
    rejected: dict[int, str] = field(default_factory=dict)
    accepted: int = 0
    examples: float = 0
    bytes_down: int = 0
    bytes_up: int = 0
    _change_sum: State = field(default_factory=dict)
    _square_norm_sum: float = 0.0
    _metric_sums: dict[str, float] = field(default_factory=dict)
    mask: Mask | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """The entries that `configure_train` was given."""
    client_config: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Further entries for single clients, which an aggregator may add in `begin`."""
    previous: State = field(default_factory=dict)
    """The global model, where a method's `prepare` has made `start` another."""
    keys: tuple[str, str] = messages.ARRAYS, messages.EXAMPLES
    """The names in a reply of its model's record, and of its weight in the mean."""

    def read(self, client: int, reply: Message) -> Update:
        [update] = self._measured([self._unpacked(client, reply)])
        if isinstance(update, BadReplyError):
            raise update
        return update

    def _read_all(self, replies: Iterator[tuple[int, Message | None]]) -> Iterator[tuple[Message, Update]]:
        """The good `replies` with their updates; the others go to `rejected`. A GPU is read once for many of them."""
        size = sum(tensor.nbytes for tensor in self.start.values())
        on_cpu = all(tensor.device.type == "cpu" for tensor in self.start.values())
        while group := list(islice(replies, 1 if on_cpu else max(1, min(_GROUP, _GROUP_BYTES // size)))):
            read: dict[int, Update | BadReplyError] = {}
            for client, reply in group:
                try:
                    read[client] = self._unpacked(client, reply)
                except BadReplyError as error:
                    read[client] = error
            unpacked = {client: update for client, update in read.items() if isinstance(update, Update)}
            read.update(zip(unpacked, self._measured(list(unpacked.values())), strict=True))
            for client, reply in group:
                if isinstance(update := read.pop(client), Update) and reply is not None:
                    yield reply, update
                else:
                    self.rejected[client] = str(update)

    def _unpacked(self, client: int, reply: Message | None) -> Update:
        """The update in `reply`, with its norm not yet known."""
        if reply is None:
            raise BadReplyError("it did not reply in time")
        if reply.has_error():
            raise BadReplyError(f"it failed: {reply.error.reason}")
        metrics = reply_metrics(reply.content)
        model_key, weight_key = self.keys
        examples = metrics.pop(weight_key, None)
        if not isinstance(examples, int | float) or not 0 < examples < math.inf:
            raise BadReplyError(f"its MetricRecord needs a positive {weight_key!r}")
        try:
            extras = {key: decode(record) for key, record in messages.array_records(reply.content).items()}
        except (TypeError, ValueError, EOFError) as error:
            raise BadReplyError(f"its arrays cannot be read: {error}") from None
        state = extras.pop(model_key if model_key in extras else next(iter(extras), ""), {})
        _check_shapes(state, self.start)
        state, extras = self._here(state), {key: self._here(extra) for key, extra in extras.items()}
        starts, ends = ([_widen(model[name]) for name in self.start] for model in (self.start, state))
        delta = dict(zip(self.start, map_all(torch._foreach_sub, ends, starts), strict=True))
        return Update(client, examples, state, delta, math.nan, metrics, extras)

    def _measured(self, updates: Sequence[Update]) -> list[Update | BadReplyError]:
        """Each of `updates` with its norm, or the reason why it is refused."""
        squares = iter(_square_norms([delta for update in updates for delta in update.change.values()]))
        # A user's method may well keep −inf, as the logarithm of a zero count.
        extras = [
            [one for key, extra in update.extras.items() if not key.startswith("local.") for one in extra.values()]
            for update in updates
        ]
        all_sound = all_finite([tensor for tensors in extras for tensor in tensors])
        measured: list[Update | BadReplyError] = []
        for update, tensors in zip(updates, extras, strict=True):
            own = {name: next(squares) for name in update.change}
            infinite = [name for name, square in own.items() if not math.isfinite(square)]
            # A constant buffer may hold −inf, as an attention mask does.
            moved = (name in self.parameters or not update.state[name].equal(self.start[name]) for name in infinite)
            if any(moved) or not (all_sound or all_finite(tensors)):
                measured.append(BadReplyError(NOT_FINITE))
                continue
            for name in infinite:
                update.change[name].zero_()
            measured.append(replace(update, square_norm=sum(own[name] for name in self.parameters)))
        return measured

    def add(self, update: Update) -> None:
        # Summing deltas, not weights, loses less to rounding and leaves an unchanged entry exactly as it was.
        if not self._change_sum:
            self._change_sum = {name: torch.zeros_like(change) for name, change in update.change.items()}
        deltas = [update.change[name] for name in self._change_sum]
        apply_all(partial(torch._foreach_add_, alpha=update.examples), list(self._change_sum.values()), deltas)
        self._square_norm_sum += update.examples * update.square_norm
        for key, value in update.metrics.items():
            if isinstance(value, int | float):
                self._metric_sums[key] = self._metric_sums.get(key, 0.0) + update.examples * value
        self.examples += update.examples
        self.accepted += 1

    def mean_change(self) -> State:
        """The accepted clients' changes, weighted by their examples."""
        return {name: total / self.examples for name, total in self._change_sum.items()}

    def mean_state(self) -> State:
        return self.moved_by(self.mean_change())

    def mean_metrics(self) -> dict[str, float]:
        return {key: total / self.examples for key, total in self._metric_sums.items()}

    def moved_by(self, change: State) -> State:
        return self.typed({name: _widen(start) + change[name] for name, start in self.start.items()})

    def typed(self, state: State) -> State:
        """`state` in the model's own types: integer buffers are rounded."""
        return {
            name: (state[name] if start.is_floating_point() else state[name].double().round()).to(start.dtype)
            for name, start in self.start.items()
        }

    def update_norm(self, state: State) -> float:
        before = self.previous or self.start
        return math.sqrt(sum(_square_norms([state[name] - before[name] for name in self.parameters])))

    def client_distance(self, state: State) -> float:
        """The clients' weighted root-mean-square distance from `state`, from sums alone."""
        mean = self.mean_change()
        spread = self._square_norm_sum / self.examples - sum(_square_norms([mean[name] for name in self.parameters]))
        offset = sum(_square_norms([state[name] - self.start[name] - mean[name] for name in self.parameters]))
        return math.sqrt(max(spread, 0.0) + offset)

    def _here(self, state: State) -> State:
        device = next(iter(self.start.values())).device
        return {name: tensor if tensor.device == device else tensor.to(device) for name, tensor in state.items()}


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether every entry of `tensors` is finite, with one wait for their device."""
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def reply_metrics(content: RecordDict) -> dict[str, Any]:
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {key: value for record in records for key, value in record.items()}


def _check_shapes(state: State, expected: State) -> None:
    if odd := state.keys() ^ expected.keys():
        raise BadReplyError(f"its tensors differ from the model's, as in {min(odd)!r}")
    for name, tensor in state.items():
        if tensor.shape != expected[name].shape:
            raise BadReplyError(f"its {name} has shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def _square_norms(tensors: list[Tensor]) -> list[float]:
    if tensors and tensors[0].device.type != "cpu":
        return [norm * norm for norm in torch.stack(map_all(torch._foreach_norm, tensors)).tolist()]
    return [torch.dot(tensor.reshape(-1), tensor.reshape(-1)).item() for tensor in tensors]
