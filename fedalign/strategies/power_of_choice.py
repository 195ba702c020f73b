"""Power-of-choice (Cho et al., arXiv 2010.01243), and the sampler that a config names."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fedalign.config import Config
from fedalign.errors import InputError, RunError
from fedalign.seeding import numpy_rng
from fedalign.strategies.fedavg import cohort_size
from fedalign.strategies.parts import CohortRequest, Sampler
from fedalign.strategies.updates import ServerState
from fedalign.util.imports import construct, load_object

if TYPE_CHECKING:
    from fedalign.resets import Resets
    from fedalign.runs.experiment import Experiment


class PowerOfChoice(Sampler):
    """Draws some candidates, in proportion to their examples, and trains those on which the model does worst.

    Each candidate downloads the model, and reports its loss on all of its training examples, augmented as in training.
    The paper then gives the chosen clients equal weights in the mean; here they keep the weights of their examples.

    Args:
        candidates: How many to draw, at most all the clients. By default, twice as many as train.
    """

    def __init__(self, candidates: int | None = None) -> None:
        self.candidates = candidates

    def check_run(self, experiment: "Experiment", strategy: Any, resets: "Resets | None") -> None:
        clients = len(experiment.federation.client_sizes(0))
        if (self.candidates or 0) > clients:
            raise InputError(f"strategy.candidates is {self.candidates}, but there are {clients} clients")
        self._draws(clients, cohort_size(clients, strategy.fraction))

    def sample(self, state: ServerState, request: CohortRequest) -> list[int]:
        clients, rng = request.candidates, numpy_rng(request.seed, "candidates", state.number)
        sizes = np.array([state.sizes[client] if state.sizes else 1 for client in clients], float)
        drawn = rng.choice(clients, self._draws(len(clients), request.count), replace=False, p=sizes / sizes.sum())
        if not (request.poll and (losses := request.poll(drawn.tolist()))):
            raise RunError("no candidate of power-of-choice reported its loss")
        # Ties fall in the order of the draw, which is random.
        answered = [client for client in drawn.tolist() if client in losses]
        worst_first = sorted(answered, key=lambda client: -math.inf if math.isnan(losses[client]) else -losses[client])
        return worst_first[: request.count]

    def _draws(self, clients: int, count: int) -> int:
        if count >= clients:
            raise InputError("power-of-choice has no choice when every client trains; lower strategy.fraction")
        if (self.candidates or count) < count:
            raise InputError(f"strategy.candidates is {self.candidates}, but {count} clients train in each round")
        return min(clients, self.candidates or 2 * count)


def configured_sampler(config: Config) -> Sampler | None:
    """The sampler that `strategy.sampler` names, or None for the uniform default."""
    settings = config.strategy
    if settings.sampler == "uniform" or settings.name == "centralised":
        return None
    if config.privacy.is_on:
        raise InputError(
            f'[privacy] needs each client to join by its own coin, and strategy.sampler = "{settings.sampler}" chooses'
        )
    if settings.sampler == "power-of-choice":
        return PowerOfChoice(settings.candidates)
    made = construct(load_object(settings.sampler, "strategy.sampler"), settings.sampler_args, "strategy.sampler")
    if not isinstance(made, Sampler):
        raise InputError(f"strategy.sampler: {settings.sampler} is not a fedalign.strategies.Sampler")
    return made
