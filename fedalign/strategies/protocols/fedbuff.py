"""FedBuff (Nguyen et al., arXiv 2106.06639)."""

from fedalign.clients.messages import State
from fedalign.strategies.protocols.asynchronous import Asynchronous
from fedalign.strategies.updates import Round, Update, difference


class FedBuff(Asynchronous):
    """Gives the aggregator the `buffer` earliest deltas, each taken from its own start and discounted for staleness.

    Unlike the paper's, the mean is weighted by examples, and the clients that arrived are replaced together, at the
    server's step. So with a `buffer` of all the clients at work, this is FedAvg. Buffers, such as BatchNorm's
    statistics, move towards the clients' values, since a sum of stale deltas could make a variance negative.
    """

    def carried(self, current: Round, update: Update) -> State:
        return update.state | {name: update.change[name] for name in current.parameters}

    def change(self, current: Round, carried: State) -> State:
        deltas = {name: carried[name] for name in current.parameters}
        return deltas | difference({name: one for name, one in carried.items() if name not in deltas}, current.start)
