"""Check a round's uploads, and turn the good ones into updates."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from fedalign.clients.messages import State
from fedalign.clients.uploads.replies import BadReplyError, Upload
from fedalign.strategies.attacks import Attack
from fedalign.strategies.updates import NOT_FINITE, Round, Update, _square_norms, _widened
from fedalign.training.foreach import map_all
from fedalign.training.hardware import memory_bytes

# The most replies, and bytes of their deltas, that a GPU checks with one read-back.
_GROUP, _GROUP_BYTES = 256, 1 << 28
# The most bytes of updates that wait on a GPU.
_WAITING_BYTES = 1 << 30


class AcceptedUpdates:
    """The updates of the `current` round, one at a time. An upload that is refused goes to `current.rejected`."""

    def __init__(
        self, current: Round, uploads: Iterable[tuple[int, Upload | BadReplyError]], attack: Attack | None = None
    ) -> None:
        self._round, self._checker = current, Checker(current)
        self._updates, self._total = self._accept(iter(uploads)), 0.0
        if attack:
            self._updates = attack.corrupt(current, self._updates)
        current._all_examples = self._all_examples

    def __iter__(self) -> Iterator[Update]:
        while (update := next(self._updates, None)) is not None:
            yield update
        self._round._all_examples = lambda: self._round.examples

    def _accept(self, uploads: Iterator[tuple[int, Upload | BadReplyError]]) -> Iterator[Update]:
        checker = self._checker
        while group := dict(
            islice(uploads, 1 if checker.on_cpu else max(1, min(_GROUP, _GROUP_BYTES // checker.size)))
        ):
            for client, update in checker.check(group).items():
                if isinstance(update, Update):
                    self._round.bytes_up += group[client].size  # type: ignore[union-attr]
                    yield update
                else:
                    self._round.rejected[client] = str(update)

    def _all_examples(self) -> float:
        """The examples of all accepted updates. A later reply may yet be refused, so this waits for all of them."""
        if not self._total:
            budget = memory_bytes() // 8 if self._checker.on_cpu else _WAITING_BYTES
            self._total, rest = self._round.examples, self._updates
            # An update holds a model and its delta.
            held = list(islice(rest, budget // (2 * self._checker.size)))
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


class Checker:
    """Refuses an upload that does not fit the `current` round's model, or is not finite."""

    def __init__(self, current: Round) -> None:
        self._start, self._parameters = current.start, current.parameters
        self._widened = _widened(list(current.start.values()))
        self._device = self._widened[0].device
        self.on_cpu, self.size = self._device.type == "cpu", 1 + sum(tensor.nbytes for tensor in self._widened)

    def check(self, uploads: dict[int, Upload | BadReplyError]) -> dict[int, Update | BadReplyError]:
        """Each client's update, or the reason why it has none. The device is read back once for them all."""
        fitting = {client: one for client, one in uploads.items() if isinstance(one, Upload) and not self._misfit(one)}
        models = {client: self._here(upload.weights) for client, upload in fitting.items()}
        deltas = {client: self._delta(model) for client, model in models.items()}
        squares = iter(_square_norms([tensor for delta in deltas.values() for tensor in delta.values()]))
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
        ends = _widened([model[name] for name in self._start])
        return dict(zip(self._start, map_all(torch._foreach_sub, ends, self._widened), strict=True))

    def _here(self, state: State) -> State:
        return {name: one if one.device == self._device else one.to(self._device) for name, one in state.items()}


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether every entry of `tensors` is finite, with one wait for their device."""
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def _must_be_finite(extras: dict[str, State]) -> list[Tensor]:
    # A user's method may well keep −inf, as the logarithm of a zero count.
    return [tensor for key, extra in extras.items() if not key.startswith("local.") for tensor in extra.values()]
