"""FFA-LoRA (Sun et al., arXiv 2403.12313)."""

from fedalign.methods.lora.factors import LoraMethod
from fedalign.training.needs import Needs


class FfaLora(LoraMethod):
    """Freezes every adapter's A at its first value. The mean of the clients' B·A is then their mean B times A.

    The frozen factor is a mask, so no optimiser, correction or reset moves it. In an embedding, where peft draws B at
    random, A and B swap roles.
    """

    needs = Needs(private=True)

    def frozen_weights(self, server_round: int | None) -> list[str]:
        return [adapter.a for adapter in self.adapters]
