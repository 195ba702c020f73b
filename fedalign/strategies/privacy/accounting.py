"""The ε of the Poisson-sampled Gaussian mechanism, by dp-accounting's privacy loss distributions."""

import math
from functools import lru_cache
from typing import Any

from fedalign.errors import InputError
from fedalign.runs.metrics.formats import rounded_up

_LEAST_NOISE, _MOST_NOISE = 0.05, 10_000.0


def epsilon(noise_multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """An upper bound on the ε at `delta` after `rounds` rounds, in each of which a client joins with chance `rate`."""
    return rounded_up(_one_round(noise_multiplier, rate).self_compose(rounds).get_epsilon_for_delta(delta), digits=5)


@lru_cache
def noise_for(target: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier of four digits whose `epsilon` is at most `target`."""
    from scipy.optimize import brentq

    @lru_cache
    def excess(noise: float) -> float:
        if not _LEAST_NOISE <= noise <= _MOST_NOISE:
            raise InputError(
                f"no noise multiplier from {_LEAST_NOISE:g} to {_MOST_NOISE:,g} gives privacy.epsilon = {target:g} at "
                f"privacy.delta = {delta:g}; change either, or set privacy.noise_multiplier"
            )
        return epsilon(noise, rate, rounds, delta) - target

    low, high = 1.0, 2.0
    while excess(high) > 0:
        low, high = high, 2 * high
    while excess(low) <= 0:
        low, high = low / 2, low
    # Few digits, so that machines which round differently still add the same noise.
    noise = rounded_up(brentq(excess, low, high, rtol=1e-5) * (1 - 1e-4), digits=4)
    while excess(noise) > 0:
        noise = rounded_up(noise * (1 + 1e-9), digits=4)
    return noise


@lru_cache(4)
def _one_round(noise: float, rate: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    # Any grid gives an upper bound. The library's fixed one is too slow to use every round, and with little noise it
    # outgrows the memory; this one follows the loss's standard deviation, about rate / noise, and its largest value.
    largest = (0.5 / noise + 10) / noise
    largest = math.log1p(rate * math.expm1(largest)) if largest < 100 else largest
    spacing = max(rate / noise / 50, largest / 50_000, min(largest**2 / 100_000, largest / 1_000))
    return from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=spacing)
