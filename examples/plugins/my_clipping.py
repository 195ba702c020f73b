r"""Flower's client-side clipping, which is a strategy and a client mod.

In this folder:

    fedalign run quickstart --set strategy.aggregator=my_clipping:clipped --set strategy.aggregator_args.clients=10 \
        --set client.mods=flwr.clientapp.mod:fixedclipping_mod
"""

from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg


def clipped(clients):
    return DifferentialPrivacyClientSideFixedClipping(FedAvg(), 0.1, clipping_norm=0.5, num_sampled_clients=clients)
