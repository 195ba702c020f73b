"""How far a round's LoRA adapters are from the mean of the clients' products."""

import math

import torch
from torch import Tensor

from fedalign.clients.messages import State
from fedalign.methods.lora.factors import Factors, MeanProduct, find_adapters, stacked
from fedalign.strategies.updates import Round, Update


class AveragingError:
    """‖B·A − P‖ / ‖P − B₀·A₀‖ over all shared adapters, where P is the weighted mean of the clients' products.

    B·A is the round's result, and B₀·A₀ its start. So it is a share of the change that exact averaging would make.
    """

    def __init__(self, current: Round) -> None:
        self._round = current
        shared = (name for name in current.parameters if name not in current._kept_local)
        self._means = {adapter: MeanProduct() for adapter in find_adapters(shared)}

    def add(self, update: Update) -> None:
        for adapter, mean in self._means.items():
            mean.add(adapter.read(update.state), update.examples)

    def measure(self, model: State) -> dict[str, float]:
        """The entry for the round's metrics, given its result. There is none if no adapter changed."""
        if not self._means or not self._round.accepted:
            return {}
        squares = []
        for adapter, mean in self._means.items():
            b, a = mean.factors()
            differences = [stacked([(-b, a), adapter.read(end)]) for end in (model, self._round.start)]
            squares.append(torch.stack([_square_norm(factors) for factors in (*differences, (b, a))]))
        error, change, size = torch.stack(squares).sum(0).tolist()
        # Below this, the change is lost in the rounding of the sums.
        if not change > 1e-14 * size:
            return {}
        return {"lora_error": math.sqrt(max(float(error / change), 0.0))}


def _square_norm(factors: Factors) -> Tensor:
    """‖B·A‖², without forming the product."""
    b, a = factors
    return ((b.mT @ b) * (a @ a.mT)).sum()
