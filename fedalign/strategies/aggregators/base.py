"""The aggregator's interface."""

from typing import Any

from fedalign.clients.messages import State
from fedalign.strategies.client_store import Stateful
from fedalign.strategies.updates import Round, Update
from fedalign.training.needs import Needs, Part


class Aggregator(Stateful, Part):
    """The weighted mean. Subclass it for another rule; the strategy restores frozen entries and types afterwards."""

    needs = Needs(private=True)
    """A subclass that does not set it gets `cpu`, `whole_state` and `edits_model`."""
    updates: list[Update]
    """The round's updates, which `add` gathers if `needs.all_replies` is set."""
    _reorders_units = False

    def begin(self, current: Round) -> dict[str, Any]:
        """Start the `current` round. Returns entries to add to every client's ConfigRecord."""
        return {}

    def add(self, update: Update) -> None:
        """See the `update` in an accepted reply. They come in a fixed order."""
        if self.needs.all_replies:
            self.updates.append(update)

    def finish(self, current: Round) -> State:
        """The next model, once the `current` round's replies are in."""
        return current.mean_state()
