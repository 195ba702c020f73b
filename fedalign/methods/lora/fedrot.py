"""FedRot-LoRA (Zhang et al., arXiv 2602.23638)."""

from fedalign.methods.lora.factors import LoraMethod, identity_like, nearest_orthogonal
from fedalign.training.hooks import ClientContext
from fedalign.training.needs import Needs


class FedRot(LoraMethod):
    """After training, a client turns each adapter to B·R and Rᵀ·A, which leaves their product as it is.

    The rotation R brings A, or in odd rounds B, closest to the global one. It skips round 1, where that B is zero.
    R is never a reflection.

    Args:
        strength: λ: use the rotation nearest to (1 − λ)·I + λ·R. 0 is plain LoRA.
    """

    needs = Needs(private=True)
    mixes_ranks = True

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = strength

    def end(self, client: ClientContext) -> None:
        if client.round == 1 or not self.strength:
            return
        for adapter in self.adapters:
            (b, a), (global_b, global_a) = adapter.read(client.weights), adapter.read(client.global_weights)
            turn = nearest_orthogonal(b.mT @ global_b if client.round % 2 else a @ global_a.mT, reflects=False)
            if self.strength < 1:
                turn = nearest_orthogonal(identity_like(a, a.shape[1]).lerp(turn, self.strength), reflects=False)
            adapter.write(client.weights, (b @ turn, turn.mT @ a))
