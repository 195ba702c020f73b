"""The protocols besides the synchronous one, a file each. They use the hooks of `Protocol` and nothing else."""

from fedalign.strategies.protocols.asynchronous import Asynchronous
from fedalign.strategies.protocols.fedasync import FedAsync
from fedalign.strategies.protocols.fedbuff import FedBuff
from fedalign.strategies.protocols.gossip import Gossip

__all__ = ["Asynchronous", "FedAsync", "FedBuff", "Gossip"]
