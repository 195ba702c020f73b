"""Run a local method's server half inside a strategy.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fedalign.clients.messages import CLIENT_STATE, SERVER_STATE, State, in_model_order, reply_records, slot_record
from fedalign.errors import RunError
from fedalign.methods import ClientTask, LocalMethod, Reply, ServerContext
from fedalign.strategies.client_store import Stateful
from fedalign.strategies.updates import Round, Update

_SERVER = "server"


class ServerHalf(Stateful):
    """Keeps a method's state, under "server" and each client's number, and calls its server hooks.

    Args:
        method: By default one that does nothing.
        slot: Its storage key, which names its records and its part of a checkpoint.
        shares: Each client's share of all examples.
        entries: What to add to every message's ConfigRecord.
    """

    # A released subclass need not call the constructor.
    method, slot, _entries = LocalMethod(), "correction", dict[str, Any]()
    _attributes: dict[str, Any] | None = None

    def __init__(
        self,
        method: LocalMethod | None = None,
        slot: str = "correction",
        shares: Sequence[float] = (),
        entries: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.slot, self._shares, self._entries = method or LocalMethod(), slot, shares, dict(entries or {})
        self._round, self._server = Round(0, {}, [], [], []), ServerContext(0, {}, {}, {})

    def begin(self, current: Round) -> None:
        """Start the `current` round."""
        weights = {name: current.start[name] for name in current.parameters}
        self.memory[_SERVER] = state = in_model_order(self.memory.get(_SERVER, {}), weights)
        reverses = bool(current.mask and current.mask.reverses)
        self._round, self._server = current, ServerContext(current.number, weights, current.frozen, state, reverses)
        now, before = dict(vars(self.method)), self._attributes
        if before is not None and (changed := [key for key, value in now.items() if before.get(key) is not value]):
            warnings.warn(
                f"{type(self.method).__name__} assigns self.{changed[0]} on the server. Clients do not see that, "
                "and a resume loses it; keep it in server.state",
                stacklevel=1,
            )
        self._attributes = now

    def prepare(self, current: Round) -> State:
        """The model that the method has the `current` round start from."""
        if not self.method.overrides("prepare"):
            return current.start
        self.begin(current)
        return self._whole_model("prepare", current.start)

    def entries(self) -> dict[str, Any]:
        """The entries that the method adds to every message."""
        return dict(self._entries)

    def configure(self, task: ClientTask) -> None:
        if self.method.configure(self._server, task) not in (None, task):  # type: ignore[func-returns-value]
            raise RunError(
                f"{type(self.method).__name__}.configure returned a value, which would be lost; edit the task"
            )

    def broadcast(self) -> dict[str, State]:
        """What the method sends to every client, by record."""
        # A copy: `collect` edits the server's state while later clients' messages still wait.
        shared = {name: tensor.clone() for name, tensor in (self.method.broadcast(self._server) or {}).items()}
        if self.method._sends_updates and not self.method.needs.whole_state:
            shared = {name: tensor for name, tensor in shared.items() if name not in self._round._kept_local}
        return {slot_record(self.slot, SERVER_STATE): shared} if shared else {}

    def state_of(self, client: int) -> dict[str, State]:
        """What the method has kept for `client`, by record."""
        state = self.memory.get(str(client))
        return {slot_record(self.slot, CLIENT_STATE): state} if state else {}

    def add(self, update: Update) -> None:
        """Commit what the client of `update` keeps, and have the method collect its reply."""
        kept, sent = map(update.extras.get, reply_records(self.slot))
        owner, collects = str(update.client), self.method.overrides("collect")
        if kept is None and not collects:
            return
        delta = {name: update.change[name] for name in self._server.weights or update.change}
        stored = self.memory.get(owner, {}) if kept is None else {name: one.clone() for name, one in kept.items()}
        # A file on disk is read onto the CPU.
        device = next(iter(delta.values())).device
        state = {name: tensor.to(device) for name, tensor in in_model_order(stored, delta).items()}
        if collects:
            self._warn_of_kept_local(sent or {})
            client, (steps, _, lr) = update.client, self._round._workload(update.client)
            parts = self._shares[client], delta, sent or {}, state, steps, lr, self._round._all_examples
            self.method.collect(self._server, Reply(client, update.examples, *parts))
        if state or owner in self.memory:
            self.memory[owner] = state

    def finish(self, state: State) -> State:
        return self._whole_model("finish", state) if self.method.overrides("finish") else state

    def forget(self, entries: State) -> None:
        if not self.method._keeps_models:
            super().forget(entries)

    def _whole_model(self, hook: str, state: State) -> State:
        # Copies both ways: earlier records share the tensors given, and the method may keep those that it returns.
        made = getattr(self.method, hook)(self._server, {name: tensor.clone() for name, tensor in state.items()})
        if not isinstance(made, Mapping) or made.keys() != state.keys():
            raise RunError(f"{type(self.method).__name__}.{hook} must return the whole model, as it was given it")
        return {name: made[name].detach().clone() for name in state}

    def _warn_of_kept_local(self, sent: State) -> None:
        if not self.method._sends_updates and (hidden := self._round._kept_local.intersection(sent)):
            warnings.warn(
                f"{type(self.method).__name__} sends {min(hidden)!r}, the name of a kept-local weight, so the server "
                "gets zeros for it; send it under another name",
                stacklevel=1,
            )
