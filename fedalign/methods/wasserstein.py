"""The Wasserstein regulariser (Lewandowski et al., arXiv 2312.00246)."""

import torch
from torch import Tensor

from fedalign.methods.l2_init import L2Init
from fedalign.training.hooks import ClientContext, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class Wasserstein(L2Init):
    """Adds λ·‖sort(θ) − sort(θ⁰)‖² for each tensor, for the run's first weights θ⁰. Its arguments are `L2`'s.

    The formula has not been confirmed against the paper. Every step sorts every tensor. On Zen 4, NumPy's AVX-512 sort
    takes 5 times as long as its AVX2 sort, which NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR" selects.
    """

    needs = Needs(private=True)

    def begin(self, client: ClientContext) -> State:
        return {name: first.flatten()[_ascending(first.flatten())] for name, first in super().begin(client).items()}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            if name in step.context:
                values = step.weights[name].flatten()
                targets = torch.empty_like(values).scatter_(0, _ascending(values), step.context[name])
                gradient.add_((values - targets).view(gradient.shape), alpha=2 * self.strength)


def _ascending(values: Tensor) -> Tensor:
    """A stable argsort."""
    if not _sorts_in_numpy(values):
        return values.argsort(stable=True)
    # NumPy's vectorised sort is several times faster than any argsort, so the index rides in the key's low half.
    bits = values.detach().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) | torch.arange(len(values))
    keys.numpy().sort()
    return keys & 0xFFFFFFFF


def _sorts_in_numpy(values: Tensor) -> bool:
    return values.device.type == "cpu" and values.dtype == torch.float32
