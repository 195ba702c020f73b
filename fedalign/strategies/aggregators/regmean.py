"""RegMean as an aggregator (Jin et al., arXiv 2212.09849), for federations that meet once."""

from typing import Any

import torch
from torch import Tensor, nn

from fedalign.clients.messages import MOMENT_EXAMPLES, MOMENTS, State
from fedalign.errors import InputError, RunError
from fedalign.fusion.moments import permute_moments, unpack_moments
from fedalign.fusion.regmean import RIDGE, LeastSquares, check_ridge
from fedalign.neurons import permute
from fedalign.strategies.aggregators.base import Aggregator
from fedalign.strategies.aggregators.matched import Matched
from fedalign.strategies.updates import Round, Update
from fedalign.training.needs import Needs


class RegMean(Aggregator):
    """Gives each layer the weights that best repeat every client's outputs of that layer, on that client's inputs.

    Each client sends the second moments of its layers' inputs with its model. Under a mask only the free weights are
    solved for. It is meant for one round; see `fedalign.fusion.regmean`. The moments count in `bytes_up`, may be
    larger than the model, and tell the server more about a client's data than weights do.

    Args:
        ridge: The pull towards the plain mean, as a share of the moments' mean diagonal.
        examples: The most examples on which a client measures its moments.
    """

    needs = Needs()

    def __init__(self, ridge: float = RIDGE, examples: int = 500) -> None:
        check_ridge(ridge)
        if type(examples) is not int or examples < 1:
            raise InputError(f"RegMean's examples must be a whole number, 1 or more, not {examples!r}")
        self.ridge, self.examples = ridge, examples

    def begin(self, current: Round) -> dict[str, Any]:
        self._problem = LeastSquares()
        return {MOMENT_EXAMPLES: self.examples}

    def add(self, update: Update) -> None:
        self._problem.add(update.state, _moments_in(update), update.examples)

    def finish(self, current: Round) -> State:
        return self._solve(current, current.mean_state())

    def _solve(self, current: Round, mean: State) -> State:
        problem, self._problem = self._problem, LeastSquares()
        # A kept-local bias never takes a solved value, so hold it where the updates show it: at the round's start.
        kept = {name: current.start[name] for name in current.kept_local}
        held = {name: torch.ones_like(tensor, dtype=torch.bool) for name, tensor in kept.items()}
        return problem.solve(mean | kept, self.ridge, current.frozen | held)


class MatchedRegMean(RegMean):
    """`RegMean` after the clients' units are matched as in `Matched`. It holds all of a round's replies.

    `model`, `inputs` and `seed` are as in `Matched`, and `ridge` and `examples` as in `RegMean`.
    """

    needs = Matched.needs
    reorders_units = True

    def __init__(
        self, model: nn.Module, inputs: Tensor, seed: int = 0, ridge: float = RIDGE, examples: int = 500
    ) -> None:
        super().__init__(ridge, examples)
        self._matching = Matched(model, inputs, seed)

    def add(self, update: Update) -> None:
        self.updates.append(update)

    def finish(self, current: Round) -> State:
        mean, orders = self._matching.match(current, [(update.state, update.examples) for update in self.updates])
        neurons = self._matching.neurons
        for update, own in zip(self.updates, orders, strict=True):
            moments = permute_moments(_moments_in(update), update.state, neurons, own)
            self._problem.add(permute(update.state, neurons, own), moments, update.examples)
        restored = {name: current.start[name].where(frozen, mean[name]) for name, frozen in current.frozen.items()}
        return self._solve(current, mean | restored)


def _moments_in(update: Update) -> State:
    if not update.extras.get(MOMENTS):
        raise RunError(
            f"client {update.client} sent no moments; RegMean needs fedalign's ClientApp, "
            "and a linear or convolution layer that trains"
        )
    return unpack_moments(update.extras[MOMENTS])
