"""FlexLoRA (Bai et al., arXiv 2402.11505), with one rank for all clients."""

from collections import defaultdict

import torch
from torch.nn.functional import pad

from fedalign.methods.lora.factors import Adapter, Factors, LoraMethod, MeanProduct, nearest_orthogonal
from fedalign.training.hooks import Reply, ServerContext, State
from fedalign.training.needs import Needs


class FlexLora(LoraMethod):
    """Makes each adapter the best approximation, at its rank, of the weighted mean of the clients' products B·A.

    For that mean's leading singular triplets, B = U·Σ·R and A = Rᵀ·Vᵀ. An SVD's signs and order jump between rounds,
    so the orthogonal R keeps A as near as it can be to the A that the round started from. That keeps the jumps
    out of `eval.ema` and the barriers. All of the scale is in B, so under Adam it may need a lower learning rate than
    plain LoRA. Unlike in the paper, all clients have one rank.
    """

    needs = Needs()
    mixes_ranks = True

    def __init__(self) -> None:
        self._means: dict[Adapter, MeanProduct] = defaultdict(MeanProduct)

    def broadcast(self, server: ServerContext) -> None:
        self._means.clear()

    def collect(self, server: ServerContext, reply: Reply) -> None:
        for adapter in self.adapters:
            trained = {name: server.weights[name] + reply.delta[name] for name in (adapter.b, adapter.a)}
            self._means[adapter].add(adapter.read(trained), reply.examples)

    def finish(self, server: ServerContext, weights: State) -> State:
        for adapter in self.adapters:
            _, first = adapter.read(server.weights)
            b, a = _truncated(self._means.pop(adapter).factors(), rank=first.shape[1])
            turn = nearest_orthogonal(a @ first.mT, reflects=True)
            adapter.write(weights, (b @ turn, turn.mT @ a))
        return weights


def _truncated(factors: Factors, rank: int) -> Factors:
    """U·Σ and Vᵀ of the product, cut to `rank`. The SVD is of a matrix as small as the factors' inner side."""
    (left, b), (right, a) = torch.linalg.qr(factors[0]), torch.linalg.qr(factors[1].mT)
    u, values, vt = torch.linalg.svd(b @ a.mT, full_matrices=False)
    b, a = left @ (u * values[:, None])[..., :rank], vt[:, :rank] @ right.mT
    # A layer may be narrower than the rank.
    missing = rank - a.shape[1]
    return pad(b, (0, missing)), pad(a, (0, 0, 0, missing))
