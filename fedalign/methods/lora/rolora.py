"""RoLoRA (Chen et al., arXiv 2502.01755)."""

from fedalign.methods.lora.factors import LoraMethod
from fedalign.training.needs import Needs


class RoLora(LoraMethod):
    """Trains every adapter's B in odd rounds and its A in even ones. Clients share the other, so averaging is exact."""

    needs = Needs(private=True)

    def frozen_factors(self, number: int | None) -> list[str]:
        return [] if number is None else [adapter.a if number % 2 else adapter.b for adapter in self.adapters]
