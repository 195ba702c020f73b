"""Match the clients' neurons before averaging (after FedMA, Wang et al., arXiv 2002.06440)."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.fusion import align, align_many, average
from fedalign.fusion.matching.weights import followed_by
from fedalign.neurons import Permutations, trace
from fedalign.seeding import derive_seed
from fedalign.strategies.aggregators.base import Aggregator
from fedalign.strategies.updates import Round, Update
from fedalign.training.needs import Needs


class Matched(Aggregator):
    """Weight-matches the clients' models to one another, and takes their weighted mean. Unlike FedMA it adds no units.

    The mean is then put in the order of the round's first model, to which masks and the server's state refer.
    Where no unit moves, this is the plain mean. It holds all of a round's replies.

    Args:
        model: The architecture.
        inputs: A few of its inputs, to trace it with.
        seed: Seeds the matching.
    """

    needs = Needs(cpu=True, whole_state=True, all_replies=True)
    reorders_units = True

    def __init__(self, model: nn.Module, inputs: Tensor, seed: int = 0) -> None:
        self._model, self._batches, self._seed = model, [(inputs, torch.zeros(len(inputs)).long())], seed
        self.neurons = trace(model, inputs)
        if not self.neurons.free:
            cause = "; ".join(self.neurons.notes) or "it has no hidden layer"
            raise InputError(
                f"the matched aggregators need hidden units that can move, and the model has none: {cause}"
            )
        for note in self.neurons.notes:
            warnings.warn(f"the matched aggregator: {note}", stacklevel=1)

    def begin(self, current: Round) -> dict[str, Any]:
        self._replies: list[tuple[State, float]] = []
        return {}

    def add(self, update: Update) -> None:
        # The models alone: their deltas would take as much memory again.
        self._replies.append((update.state, update.examples))

    def finish(self, current: Round) -> State:
        replies, self._replies = self._replies, []
        return self.match(current, replies)[0]

    def match(self, current: Round, replies: list[tuple[State, float]]) -> tuple[State, list[Permutations]]:
        """The matched mean of `replies`, each a model and its weight, and what puts each model in the mean's order."""
        states, weights = zip(*replies, strict=True)
        options: dict[str, Any] = {"batches": self._batches, "seed": derive_seed(self._seed, "matched", current.number)}
        matched = align_many(self._model, states, **options)
        if not any(_moves(one.permutations) for one in matched):
            return current.mean_state(), [{} for _ in replies]
        back = align(self._model, current.start, average([one.state for one in matched], weights), **options)
        return back.state, [followed_by(one.permutations, back.permutations) for one in matched]


def _moves(permutations: Permutations) -> bool:
    return any(not torch.equal(order, torch.arange(len(order))) for order in permutations.values())
