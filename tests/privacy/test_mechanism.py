"""The sampling, the clip and the noise, on updates that the tests make up."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from fedalign import load_config
from fedalign.errors import InputError
from fedalign.strategies.parts import CohortRequest
from fedalign.strategies.privacy.mechanism import PoissonSampler, SecretGenerator, private_steps
from fedalign.strategies.updates import Round, ServerState, Update

pytest.importorskip("dp_accounting")


def mechanism(clients=100, rate=0.1, dropout=0.0, **settings):
    privacy = {"noise_multiplier": 1.0, "public_data": True} | settings
    config = load_config({"rounds": 10, "strategy": {"fraction": rate, "dropout": dropout}, "privacy": privacy})
    sampler, (clipping, noise) = PoissonSampler(config), private_steps(config, clients)
    for part in (sampler, noise):
        # A fixed secret, so that the statistical tests repeat.
        part.memory["secret"] = {"bytes": torch.arange(32, dtype=torch.uint8)}

    def sample(number):
        state, request = ServerState(number, {}, [], None), CohortRequest(0, range(clients), 1, dropout)
        sampled = sampler.sample(state, request)
        return sorted(set(sampled) - set(sampler.drop_outs(state, request, sampled)))

    return SimpleNamespace(sample=sample, clipping=clipping, noise=noise, memory=clipping.memory)


def released(private, deltas, number=1, size=6, frozen=None):
    """The mean of `deltas` as the aggregator gets it. Each has two parameters of `size` entries, and then a buffer."""
    start = {name: torch.zeros(size) for name in ("first", "second", "buffer")}
    current = Round(number, start, ["first", "second"], list(range(len(deltas))), [], frozen or {})
    changes = [dict(zip(start, delta, strict=True)) for delta in deltas]
    updates = (Update(client, 1 + 1000 * client, one, one, 0.0, {}, {}) for client, one in enumerate(changes))
    for update in private.clipping.process(current, updates):
        current.add(update)
    return torch.stack(list(private.noise.release(private.clipping.release(current)).mean_change().values()))


def test_secret_draws_are_gaussian_and_differ_by_secret_address_and_call():
    generator = SecretGenerator(b"a", "noise", 1)
    draws = [generator.normal(0, 1, 50_000), generator.normal(0, 1, 50_000)]
    draws += [SecretGenerator(*key).normal(0, 1, 50_000) for key in [(b"b", "noise", 1), (b"a", "noise", 2)]]
    assert min(kstest(one, "norm").pvalue for one in draws) > 0.001
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.02
    assert np.array_equal(draws[0], SecretGenerator(b"a", "noise", 1).normal(0, 1, 50_000))


@pytest.mark.parametrize(("public", "rate", "dropout"), [(True, 0.2, 0), (False, 0.25, 0.2)])
def test_clients_join_independently(public, rate, dropout):
    private = mechanism(50, rate, dropout, public_data=public)
    joined = np.array([np.isin(np.arange(50), private.sample(number)) for number in range(1, 2001)])
    assert np.abs(joined.mean(0) - 0.2).max() < 0.04
    # A cohort of a fixed size would have no variance.
    assert joined.sum(1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.1)
    assert abs(np.corrcoef(joined[1:].ravel(), joined[:-1].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [
        ({"noise_multiplier": 1.5, "clip": 2.0}, 1.5 * 2 / 10),
        ({"noise_multiplier": 1.5, "clip": 2.0, "public_data": False}, 1.5 * 2 / 10),
        ({"noise_multiplier": 1.5, "clip": 2.0, "dropout": 0.5}, 1.5 * 2 / 5),
        # The count's noise is 25 / 20, which leaves (2⁻² − 2.5⁻²)^−½ = 10/3 for the sum.
        ({"noise_multiplier": 2.0, "clip": "adaptive", "initial_clip": 3.0, "rate": 0.25}, 10 / 3 * 3 / 25),
    ],
)
def test_the_noise_has_its_variance_even_without_clients(settings, deviation):
    first, second = (released(mechanism(**settings), [], number, size=100_000)[:2].ravel() for number in (1, 2))
    assert first.var().item() == pytest.approx(deviation**2, rel=0.01)
    assert abs(first.mean()) < 0.01 * deviation
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def test_secret_noise_repeats_only_on_the_same_sum():
    nothing, little = torch.zeros(3, 10_000), torch.full((3, 10_000), 1e-6)
    first, again, other = (
        released(mechanism(public_data=False), [delta], size=10_000)[0] for delta in (nothing, nothing, little)
    )
    assert first.equal(again)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=5), st.floats(1e-3, 1e3), st.integers(0, 99))
def test_no_client_moves_the_sum_by_more_than_the_clip(powers, clip, seed):
    generator = torch.Generator().manual_seed(seed)
    deltas = [10.0**power * torch.randn(3, 6, generator=generator) for power in powers]
    whole = released(mechanism(clip=clip), deltas)
    for absent, delta in enumerate(deltas):
        moved = 10 * (whole - released(mechanism(clip=clip), deltas[:absent] + deltas[absent + 1 :]))
        assert moved.norm().item() == pytest.approx(min(clip, delta[:2].double().norm().item()), abs=1e-5 * clip)


def test_buffers_and_frozen_entries_take_nothing():
    frozen = torch.arange(6) < 2
    mean = released(mechanism(), [torch.ones(3, 6)], frozen={"first": frozen})
    assert (mean == 0).tolist() == [frozen.tolist(), [False] * 6, [True] * 6]


@pytest.mark.parametrize("initial", [0.02, 300.0])
def test_the_adaptive_clip_finds_the_median(initial):
    norms = torch.logspace(-1, 2, 60) ** 2 / 10
    private, clips = mechanism(60, 0.5, noise_multiplier=0.5, clip="adaptive", initial_clip=initial), []
    for number in range(1, 301):
        released(private, [norms[client] * torch.eye(3, 1) for client in private.sample(number)], number, size=1)
        clips.append(private.memory["clip"]["next"].item())
    assert (norms <= np.median(clips[-50:])).float().mean() == pytest.approx(0.5, abs=0.04)


def test_the_count_has_its_noise_and_a_client_moves_it_by_a_half():
    def votes(deltas, number):
        released(private := mechanism(400, clip="adaptive", initial_clip=1.0), deltas, number)
        return -40 / 0.2 * private.memory["clip"]["next"].log().item()

    assert np.std([votes([], number) for number in range(1, 401)]) == pytest.approx(40 / 20, rel=0.1)
    moved = [votes([size * torch.ones(3, 6)], 1) - votes([], 1) for size in (0.01, 100)]
    assert moved == pytest.approx([0.5, -0.5])


def test_a_count_that_would_spend_everything_is_refused():
    with pytest.raises(InputError, match=r"privacy\.count_noise = 1 or more"):
        mechanism(clip="adaptive")
