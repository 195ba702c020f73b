"""The aggregator's interface."""

from typing import Any

from fedalign.messages import State
from fedalign.strategies.memory import Stateful
from fedalign.strategies.updates import Round, Update


class Aggregator(Stateful):
    """The weighted mean. Subclass it for another rule; the strategy restores frozen entries and types afterwards."""

    def begin(self, current: Round) -> dict[str, Any]:
        """Start the `current` round. Returns entries to add to every client's ConfigRecord."""
        return {}

    def add(self, update: Update) -> None:
        """See the `update` in an accepted reply. They come in a fixed order."""

    def finish(self, current: Round) -> State:
        """The next model, once the `current` round's replies are in."""
        return current.mean_state()
