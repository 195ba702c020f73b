"""Run a local method's server half inside a strategy.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more.
"""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from fedalign.clients.messages import CLIENT_STATE, SENT, SERVER_STATE, State, in_model_order, part_record
from fedalign.errors import RunError
from fedalign.methods import ClientTask, LocalMethod, Reply, ServerContext
from fedalign.strategies.parts import RoundPart
from fedalign.strategies.updates import Round, Update

_SERVER = "server"
_CLIENT_HOOKS = ("begin", "batch", "logits", "loss", "gradients", "end_phase", "end")


class ServerHalf(RoundPart):
    """Keeps a method's state, under "server" and each client's number, and calls its server hooks.

    Args:
        method: The local method.
        storage_key: Names its records in a message, and its part of a checkpoint.
        shares: Each client's share of all examples.
        entries: What to add to every message's ConfigRecord.
    """

    def __init__(
        self,
        method: LocalMethod,
        storage_key: str,
        shares: Sequence[float] = (),
        entries: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.storage_key, self._shares, self.entries = method, storage_key, shares, dict(entries or {})
        self._round, self._server = Round(0, {}, [], [], []), ServerContext(0, {}, {}, {})
        self._attributes: dict[str, Any] | None = None
        codes = list(
            _nested(code for name, code in _functions(method).items() if name != "configure" and _reads_config(code))
        )
        self.named_entries = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
        """The config entries that the client's half may look up, though perhaps not in every round."""

    def begin(self, current: Round) -> None:
        """Start the `current` round."""
        weights = {name: current.start[name] for name in current.parameters}
        self.memory[_SERVER] = state = in_model_order(self.memory.get(_SERVER, {}), weights)
        reverses = bool(current.mask and current.mask.reverses)
        self._round, self._server = current, ServerContext(current.number, weights, current.frozen, state, reverses)
        self._check_attributes()

    def prepare(self, current: Round) -> State:
        """Return the model that the `current` round should start from."""
        if not self.method.overrides("prepare"):
            return current.start
        self.begin(current)
        return self._whole_model("prepare", current.start)

    def configure(self, task: ClientTask) -> None:
        if self.method.configure(self._server, task) not in (None, task):  # type: ignore[func-returns-value]
            raise RunError(
                f"{type(self.method).__name__}.configure returned a value, which would be lost; edit the task"
            )

    def broadcast(self) -> dict[str, State]:
        """What the method sends to every client, by record."""
        # A copy: `collect` edits the server's state while later clients' messages still wait.
        shared = {name: tensor.clone() for name, tensor in (self.method.broadcast(self._server) or {}).items()}
        if self.method.sends_updates and not self.method.needs.whole_state:
            shared = {name: tensor for name, tensor in shared.items() if name not in self._round.kept_local}
        return {part_record(self.storage_key, SERVER_STATE): shared} if shared else {}

    def state_of(self, client: int) -> dict[str, State]:
        """What the method has kept for `client`, by record."""
        state = self.memory.get(str(client))
        return {part_record(self.storage_key, CLIENT_STATE): state} if state else {}

    def add(self, update: Update) -> None:
        """Commit what the client of `update` keeps, and have the method collect its reply."""
        kept, sent = (update.extras.get(part_record(self.storage_key, record)) for record in (CLIENT_STATE, SENT))
        owner, collects = str(update.client), self.method.overrides("collect")
        if kept is None and not collects:
            return
        delta = {name: update.change[name] for name in self._server.weights or update.change}
        stored = self.memory.get(owner, {}) if kept is None else {name: one.clone() for name, one in kept.items()}
        # A file on disk is read onto the CPU.
        device = next(iter(delta.values())).device
        state = {name: tensor.to(device) for name, tensor in in_model_order(stored, delta).items()}
        if collects:
            client, (steps, _, lr) = update.client, self._round.workload(update.client)
            hidden = self._round.kept_local if self.method.sends_updates else ()
            sent = {name: torch.zeros_like(one) if name in hidden else one for name, one in (sent or {}).items()}
            facts = self._shares[client], delta, sent, state, steps, lr, self._round.all_examples
            self.method.collect(self._server, Reply(client, update.examples, *facts))
        if state or owner in self.memory:
            self.memory[owner] = state

    def finish(self, state: State) -> State:
        return self._whole_model("finish", state) if self.method.overrides("finish") else state

    def forget(self, entries: State) -> None:
        if not self.method.keeps_models:
            super().forget(entries)

    def _whole_model(self, hook: str, state: State) -> State:
        # Copies both ways: earlier records share the tensors given, and the method may keep those that it returns.
        made = getattr(self.method, hook)(self._server, {name: tensor.clone() for name, tensor in state.items()})
        if not isinstance(made, Mapping) or made.keys() != state.keys():
            raise RunError(f"{type(self.method).__name__}.{hook} must return the whole model, as it was given it")
        return {name: made[name].detach().clone() for name in state}

    def _check_attributes(self) -> None:
        """An attribute that a server hook assigns reaches neither the clients nor a checkpoint."""
        before, self._attributes = self._attributes, dict(vars(self.method))
        for key, value in self._attributes.items():
            if before is None or before.get(key) is value:
                continue
            assigns = f"{type(self.method).__name__} assigns self.{key} on the server"
            if key in _names_used_on_clients(self.method):
                raise RunError(f"{assigns}, where its clients do not see it; send it with `configure` or `broadcast`")
            warnings.warn(f"{assigns}, which a resume loses; keep it in server.state", stacklevel=1)


def _functions(method: LocalMethod) -> dict[str, CodeType]:
    return {name: function.__code__ for name, function in inspect.getmembers(type(method), inspect.isfunction)}


def _nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    """Yield each of `codes`, and the functions and comprehensions inside it."""
    for code in codes:
        yield code
        yield from _nested(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _reads_config(code: CodeType) -> bool:
    return any("config" in inner.co_names for inner in _nested([code]))


def _names_used_on_clients(method: LocalMethod) -> set[str]:
    """The attributes that the client hooks of `method` name, directly or through its other functions."""
    functions, names, waiting = _functions(method), set[str](), list(_CLIENT_HOOKS)
    while waiting:
        if code := functions.pop(waiting.pop(), None):
            used = {name for inner in _nested([code]) for name in inner.co_names}
            names |= used
            waiting += used
    return names
