"""Run a local method's server half inside a strategy.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more.
"""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

import torch

from fedalign.clients.messages import CLIENT_STATE, SENT, SERVER_STATE, State, in_model_order, part_record
from fedalign.errors import RunError
from fedalign.methods import ClientTask, LocalMethod, Reply, ServerContext
from fedalign.strategies.parts import RoundPart
from fedalign.strategies.updates import Round, Update

_SERVER = "server"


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
        self._attributes = {key: _contents(value) for key, value in vars(method).items()}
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
        state = self._whole_model("finish", state) if self.method.overrides("finish") else state
        self._check_attributes()
        return state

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
        """Refuse an attribute that a server hook has assigned or edited."""
        for key, value in vars(self.method).items():
            before, now = self._attributes.get(key, []), _contents(value)
            is_cache = isinstance(getattr(type(self.method), key, None), cached_property)
            if not is_cache and list(map(id, before)) != list(map(id, now)):
                raise RunError(
                    f"{type(self.method).__name__} changes self.{key} on the server, where neither its clients nor a "
                    "checkpoint see it; keep it in server.state, and send it with `configure` or `broadcast`"
                )


def _contents(value: Any) -> list[Any]:
    """Return `value`, followed by its items if it is a container that can be edited."""
    if isinstance(value, dict):
        return [value, *value.values()]
    return [value, *value] if isinstance(value, list | set | deque) else [value]


def _functions(method: LocalMethod) -> dict[str, CodeType]:
    return {name: function.__code__ for name, function in inspect.getmembers(type(method), inspect.isfunction)}


def _nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    """Yield each of `codes`, and the functions and comprehensions inside it."""
    for code in codes:
        yield code
        yield from _nested(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _reads_config(code: CodeType) -> bool:
    return any("config" in inner.co_names for inner in _nested([code]))
