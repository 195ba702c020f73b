"""Run a local method's server half inside a strategy.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord

from fedalign import messages
from fedalign.errors import RunError
from fedalign.messages import State, encode, in_model_order, reply_records, slot_record
from fedalign.methods import LocalMethod, Reply, ServerContext
from fedalign.methods.assembly import CORRECTION
from fedalign.strategies.memory import Stateful
from fedalign.strategies.updates import Round, Update

_SERVER = "server"


class ServerHalf(Stateful):
    """Keeps a method's state, under "server" and each client's number, and calls its server hooks.

    Args:
        method: By default one that does nothing.
        slot: Names the method's records and its part of a checkpoint.
        shares: Each client's share of all examples.
        entries: What to add to every message's ConfigRecord.
    """

    method, slot, _entries = LocalMethod(), CORRECTION, dict[str, Any]()
    _attributes: dict[str, Any] | None = None

    def __init__(
        self,
        method: LocalMethod | None = None,
        slot: str = CORRECTION,
        shares: Sequence[float] = (),
        entries: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.slot, self._shares, self._entries = method or LocalMethod(), slot, shares, dict(entries or {})
        self._pack: Callable[[State], ArrayRecord] = encode
        self._server = ServerContext(0, {}, {}, {})

    def begin(self, current: Round, pack: Callable[[State], ArrayRecord]) -> None:
        """Start a round, whose records `pack` makes."""
        weights, self._pack = {name: current.start[name] for name in current.parameters}, pack
        self._server = ServerContext(current.number, weights, current.frozen, self._state(_SERVER, weights))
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
        self.begin(current, self._pack)
        return self._whole_model("prepare", current.start)

    def order(self) -> dict[str, Any]:
        return dict(self._entries)

    def shared_records(self) -> dict[str, ArrayRecord]:
        # A copy: `collect` edits the server's state while later clients' messages still wait.
        shared = {name: tensor.clone() for name, tensor in (self.method.broadcast(self._server) or {}).items()}
        return {slot_record(self.slot, messages.SERVER_STATE): self._pack(shared)} if shared else {}

    def client_records(self, client: int) -> dict[str, ArrayRecord]:
        own = self.memory.get(str(client))
        return {slot_record(self.slot, messages.CLIENT_STATE): self._pack(own)} if own else {}

    def add(self, update: Update) -> None:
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
            share = self._shares[update.client]
            self.method.collect(self._server, Reply(update.client, update.examples, share, delta, sent or {}, state))
        if state or owner in self.memory:
            self.memory[owner] = state

    def finish(self, state: State) -> State:
        return self._whole_model("finish", state) if self.method.overrides("finish") else state

    def _whole_model(self, hook: str, state: State) -> State:
        # Copies both ways: earlier records share the tensors given, and the method may keep those that it returns.
        made = getattr(self.method, hook)(self._server, {name: tensor.clone() for name, tensor in state.items()})
        if not isinstance(made, Mapping) or made.keys() != state.keys():
            raise RunError(f"{type(self.method).__name__}.{hook} must return the whole model, as it was given it")
        return {name: made[name].detach().clone() for name in state}

    def _state(self, owner: str, model: State) -> State:
        self.memory[owner] = in_model_order(self.memory.get(owner, {}), model)
        return self.memory[owner]
