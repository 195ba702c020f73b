"""FedAsync (Xie et al., arXiv 1903.03934)."""

from collections.abc import Iterator
from typing import Any

from fedalign.clients.messages import State
from fedalign.config import Config
from fedalign.config.uploads import FORGERIES
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.protocols.asynchronous import Asynchronous
from fedalign.strategies.updates import Round, Update, difference


class FedAsync(Asynchronous):
    """At each arrival, w ← (1 − a)·w + a·w_client, where a is `mixing_rate` discounted for staleness.

    This mixes in the client's model, where FedBuff with a buffer of one adds the client's delta. The paper's proximal
    term is the local method `fedprox`.

    Args:
        mixing_rate: The share of the next model that an update with no staleness gets.
        staleness_power: As for `Asynchronous`.
    """

    def __init__(self, mixing_rate: float = 0.6, staleness_power: float = 0.5) -> None:
        super().__init__(1, staleness_power)
        self.mixing_rate = mixing_rate

    def carried(self, current: Round, update: Update) -> State:
        return update.state

    def change(self, current: Round, carried: State) -> State:
        return {name: self.mixing_rate * one for name, one in difference(carried, current.start).items()}

    def conflicts(self, config: Config, strategy: Any) -> Iterator[str]:
        yield from super().conflicts(config, strategy)
        if type(strategy.aggregator) is not Aggregator:
            yield 'it mixes each model in by itself, which leaves nothing for strategy.aggregator; use "fedbuff"'
        if config.attack.name in FORGERIES and config.attack.share:
            yield f'attack.name = "{config.attack.name}" forges from honest clients, and a round starts only one'
