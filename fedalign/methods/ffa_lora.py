"""FFA-LoRA (Sun et al., arXiv 2403.12313)."""

from fedalign._needs import Needs
from fedalign.methods._lora import LoraMethod


class FfaLora(LoraMethod):
    """Freezes every adapter's A at its first value. The mean of the clients' B·A is then their mean B times A."""

    needs = Needs(private=True)

    def _frozen(self, number: int | None) -> list[str]:
        return [adapter.a for adapter in self.adapters]
