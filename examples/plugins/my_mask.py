"""A mask that freezes whole neurons.

In this folder:

    fedalign run quickstart --set strategy.name=my_mask:ByNeuron
"""

import torch

from fedalign.masks import Mask
from fedalign.seeding import torch_rng
from fedalign.strategies import FedPFN


class NeuronMask(Mask):
    """Freeze whole neurons: a row of weights, and its bias."""

    def frozen(self, tensors):
        frozen = {}
        for name, tensor in tensors.items():
            draws = torch.rand(len(tensor), generator=torch_rng(self.seed, name.rpartition(".")[0]))
            frozen[name] = (draws < self.ratio).view(-1, *[1] * (tensor.dim() - 1))
        return frozen


class ByNeuron(FedPFN):
    def mask(self, server_round):
        return NeuronMask(super().mask(server_round).seed, self.mask_ratio)
