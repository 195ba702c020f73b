"""RoLoRA (Chen et al., arXiv 2502.01755)."""

from fedalign.methods.lora.factors import LoraMethod
from fedalign.training.needs import Needs


class RoLora(LoraMethod):
    """Trains every adapter's B in odd rounds and its A in even ones. Clients share the other, so averaging is exact.

    The frozen factor is a mask, so no optimiser or correction moves it. In an embedding, A and B swap roles.
    """

    needs = Needs(private=True)

    def frozen_weights(self, server_round: int | None) -> list[str]:
        return (
            [] if server_round is None else [adapter.a if server_round % 2 else adapter.b for adapter in self.adapters]
        )
