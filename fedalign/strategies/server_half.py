"""Run a local method's server half inside a strategy.

The server owns every client's state: it sends it with the task and commits it with an accepted reply,
so a retry, a resume or a round sat out needs nothing more.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord

from fedalign import messages
from fedalign.errors import RunError
from fedalign.messages import State, encode, in_model_order, slot_record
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
        if (kept := update.extras.get(slot_record(self.slot, messages.CLIENT_STATE))) is not None:
            self.memory[str(update.client)] = {name: tensor.clone() for name, tensor in kept.items()}
        if self.method.overrides("collect"):
            delta = {name: update.change[name] for name in self._server.weights or update.change}
            sent = update.extras.get(slot_record(self.slot, messages.SENT), {})
            state, share = self._state(str(update.client), delta), self._shares[update.client]
            self.method.collect(self._server, Reply(update.client, update.examples, share, delta, sent, state))

    def finish(self, state: State) -> State:
        if not self.method.overrides("finish"):
            return state
        finished = self.method.finish(self._server, dict(state))
        if not isinstance(finished, Mapping) or finished.keys() != state.keys():
            raise RunError(f"{type(self.method).__name__}.finish must return the whole model, as it was given it")
        # The method may keep these tensors too, and edit them later.
        return {name: finished[name].clone() for name in state}

    def _state(self, owner: str, model: State) -> State:
        self.memory[owner] = in_model_order(self.memory.get(owner, {}), model)
        return self.memory[owner]
