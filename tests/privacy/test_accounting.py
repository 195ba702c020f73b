"""The accountant, against published values and the Gaussian mechanism's exact curve."""

import math

import pytest
from scipy.stats import norm

from fedalign.errors import InputError
from fedalign.strategies.privacy.mechanism import epsilon, noise_for

pytest.importorskip("dp_accounting")


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "expected"), [(1, 1, 1, 4.3772), (1, 0.1, 100, 7.0466), (4, 0.01, 10_000, 0.9470)]
)
def test_the_reference_values(noise, rate, rounds, expected):
    assert epsilon(noise, rate, rounds, 1e-5) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(("noise", "rounds", "delta"), [(0.3, 1, 1e-5), (1, 7, 1e-9), (5, 100, 1e-3), (300, 40, 1e-6)])
def test_without_sampling_it_is_just_above_the_exact_epsilon(noise, rounds, delta):
    def exact_delta(spent):
        """Balle and Wang, arXiv 1805.06530, theorem 8."""
        mu = math.sqrt(rounds) / noise
        return norm.cdf(mu / 2 - spent / mu) - math.exp(spent) * norm.cdf(-mu / 2 - spent / mu)

    spent = epsilon(noise, 1.0, rounds, delta)
    assert exact_delta(spent) <= delta < exact_delta(0.999 * spent)


@pytest.mark.parametrize(("target", "rate", "rounds"), [(2, 0.1, 50), (0.05, 1, 3), (30, 0.5, 2)])
def test_a_target_gets_the_least_noise_that_meets_it(target, rate, rounds):
    noise = noise_for(target, rate, rounds, 1e-5)
    assert epsilon(noise, rate, rounds, 1e-5) <= target < epsilon(0.998 * noise, rate, rounds, 1e-5)


@pytest.mark.parametrize(("target", "delta"), [(1e-6, 1e-9), (1, 0.5)])
def test_a_target_that_no_noise_gives_is_refused(target, delta):
    with pytest.raises(InputError, match="no noise multiplier"):
        noise_for(target, 0.1, 1, delta)
