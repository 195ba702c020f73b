"""DP-FedAvg (McMahan et al., arXiv 1710.06963): a sampler, two steps and ε.

The adaptive clip is that of Andrew et al., arXiv 1905.03871. `checks.py` refuses whatever else would let a client's
data reach the model.
"""

import hashlib
import math
import secrets
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedalign.clients.messages import State
from fedalign.config import Config, load_config
from fedalign.config.evaluation import asked_metrics
from fedalign.errors import InputError
from fedalign.models.backbone import weights_fingerprint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies.parts import CohortRequest, RoundPart, Sampler, UpdateStep
from fedalign.strategies.privacy.checks import check_privacy, has_public_scores
from fedalign.strategies.updates import Round, ServerState, Update
from fedalign.util.formats import rounded_up
from fedalign.util.imports import require

_LEAST_NOISE, _MOST_NOISE = 0.05, 10_000.0
_CLIP_LR = 0.2
# The figures that follow from the config and the global models alone, and those that also need the test set.
_COVERED = {
    "round",
    "task",
    "task_end",
    "lr",
    "epsilon",
    "noise_multiplier",
    "clip",
    "update_norm",
    "units_reset",
    "reset",
}
_TEST_SCORES = {"loss", "accuracy", "perplexity", "rmse", "mae", "r2"}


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


class SecretGenerator:
    """Draws that follow from a `secret` and an `address` by SHAKE-256.

    NumPy's generators would not do: the noise is seen exactly on weights that no client moves, and their later draws
    can be worked out from earlier ones.
    """

    def __init__(self, secret: bytes, *address: int | str) -> None:
        self._key, self._calls = secret + repr(address).encode(), 0

    def random(self, size: int) -> np.ndarray:
        """Draw `size` uniform numbers, strictly between 0 and 1."""
        self._calls += 1
        words = np.frombuffer(hashlib.shake_256(self._key + b"%d" % self._calls).digest(8 * size), "<u8")
        return ((words >> 12) + 0.5) / 2**52

    def normal(self, loc: float, scale: float, size: int) -> np.ndarray:
        """Draw `size` Gaussian numbers."""
        return loc + scale * torch.special.ndtri(torch.from_numpy(self.random(size))).numpy()


class PoissonSampler(Sampler):
    """Each client joins a round by its own coin, with the chance `strategy.fraction`. So a round may have no client."""

    is_independent = True

    def __init__(self, config: Config) -> None:
        self._config, self.is_secret = config, config.privacy.hides_clients

    def sample(self, state: ServerState, request: CohortRequest) -> list[int]:
        coins = _generator(self, self._config, "cohort", state.number).random(len(request.candidates))
        return [request.candidates[place] for place in np.flatnonzero(coins < self._config.strategy.fraction).tolist()]

    def drop_outs(self, state: ServerState, request: CohortRequest, sampled: list[int]) -> list[int]:
        if not (self.is_secret and request.dropout):
            return super().drop_outs(state, request, sampled)
        coins = _generator(self, self._config, "drop-out", state.number).random(len(request.candidates))
        return [client for client in sampled if coins[client] < request.dropout]


class Clipping(UpdateStep):
    """Releases the sum of the clients' deltas, each scaled down to the clip, and nothing else about the clients.

    Every client has the same weight. A client that drops out or is rejected adds zero, and changes nothing else.
    """

    storage_key = "privacy"

    def __init__(self, config: Config, clients: int) -> None:
        self._settings = config.privacy
        # The accountant takes no credit for drop-outs, since a real client's would not be secret.
        self.expected_cohort = clients * config.strategy.fraction * (1 - config.strategy.dropout)

    def process(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        if self._settings.clip != "adaptive":
            self.clip = self._settings.clip
        else:
            self.clip = self.memory["clip"]["next"].item() if self.memory else self._settings.initial_clip
        weights = [current.start[name] for name in current.parameters]
        # In float32, the norm of ten million entries can be wrong by a part in a thousand.
        self._sum = weights[0].new_zeros(sum(map(torch.numel, weights)), dtype=torch.float64)
        self._unclipped, self._count = self._sum.new_zeros(()), 0
        for update in updates:
            delta = torch.cat([update.change[name].ravel() for name in current.parameters]).double()
            norm = delta.norm()
            self._sum.addcmul_(delta, self.clip / norm.clamp(min=self.clip))
            self._unclipped += norm <= self.clip
            self._count += 1
            yield update

    def release(self, current: Round) -> Round:
        released = Round(current.number, current.start, current.parameters, [], [], current.frozen, mask=current.mask)
        released.config, released.previous, released.examples = current.config, current.previous, self.expected_cohort
        # Buffers get no noise, so they take nothing from the clients either.
        released.change_sum = {name: torch.zeros_like(tensor).double() for name, tensor in current.start.items()}
        sums = self._sum.split([current.start[name].numel() for name in current.parameters])
        for name, total in zip(current.parameters, sums, strict=True):
            released.change_sum[name] = total.view_as(current.start[name])
        return released

    def adapt(self, noise: float) -> None:
        """Move the next round's clip towards the clients' median norm, by their votes plus `noise`."""
        # Each client votes ±½, so an absent client moves the count by no more than that.
        votes = self._unclipped.item() - self._count / 2 + noise
        following = self.clip * math.exp(-_CLIP_LR * votes / self.expected_cohort)
        self.memory["clip"] = {"next": torch.tensor(following, dtype=torch.float64)}

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        return {"clip": self.clip} | ({"clipped": 1 - self._unclipped.item() / self._count} if self._count else {})


class GaussianNoise(UpdateStep):
    """Adds N(0, (z·clip)²) to each entry of the sum that `clipping` releases, and answers for the run's ε."""

    storage_key = "noise"

    def __init__(self, config: Config, clipping: Clipping) -> None:
        require("dp_accounting", "[privacy]", "dp-accounting")
        self._config, self._clipping, settings = config, clipping, config.privacy
        self._rate, self._adapts = config.strategy.fraction, settings.clip == "adaptive"
        self.noise_multiplier = settings.noise_multiplier or noise_for(
            settings.epsilon, self._rate, config.rounds, settings.delta
        )
        self._count_noise = settings.count_noise or clipping.expected_cohort / 20
        self._sum_multiplier = self._multiplier_for_the_sum() if self._adapts else self.noise_multiplier
        self._published, self._data_digest = _COVERED, b""

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        check_privacy(experiment, strategy, resets)
        names = {*_TEST_SCORES, *asked_metrics(self._config.eval, self._config.data.task)}
        scores = names | {f"earlier_{name}" for name in names}
        self._published = _COVERED | scores if has_public_scores(experiment) else _COVERED
        partition = repr(experiment.federation.class_counts(0).tolist())
        self._data_digest = hashlib.sha256((experiment.fingerprint + partition).encode()).digest()

    def check_resume(self, folder: Path, last: dict[str, Any]) -> None:
        target = self._config.privacy.epsilon
        if target is not None and self._config.rounds > (planned := load_config(folder).rounds):
            raise InputError(
                f"cannot extend {folder}: its noise spends all of privacy.epsilon = {target:g} in {planned} rounds. "
                "Only a run that sets privacy.noise_multiplier can be extended, and its ε then grows"
            )
        if self.noise_multiplier != last["noise_multiplier"]:
            raise InputError(
                f"cannot resume {folder}: its noise multiplier was {last['noise_multiplier']}, and the accountant now "
                f"gives {self.noise_multiplier}; install the releases of fedalign and dp-accounting that it began with"
            )
        # The folder has no partition.json to check this against.
        if self._config.privacy.hides_clients and _stored_bytes(self, "data") != self._data_digest:
            raise InputError(f"cannot resume {folder}: the data or the partition has changed since the run began")

    def release(self, current: Round) -> Round:
        sums = current.change_sum
        # A copy of a run may play this round again with other updates, and the same noise on both sums would cancel.
        this_sum = [weights_fingerprint(sums)] if self._config.privacy.hides_clients else []
        rng = _generator(self, self._config, "privacy noise", current.number, *this_sum)
        sizes = [sums[name].numel() for name in current.parameters]
        noise = torch.from_numpy(rng.normal(0, self._sum_multiplier * self._clipping.clip, sum(sizes)))
        noise = noise.to(sums[current.parameters[0]].device)
        for name, piece in zip(current.parameters, noise.split(sizes), strict=True):
            total = sums[name].add_(piece.view_as(sums[name]))
            total = total.to(torch.promote_types(current.start[name].dtype, torch.float32))
            # Frozen entries get no noise, so they take nothing from the clients either.
            sums[name] = total.masked_fill(current.frozen[name], 0) if name in current.frozen else total
        if self._adapts:
            self._clipping.adapt(rng.normal(0, self._count_noise, 1).item())
        if self._config.privacy.hides_clients:
            _store_bytes(self, "data", self._data_digest)
        return current

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        spent = epsilon(self.noise_multiplier, self._rate, current.number, self._config.privacy.delta)
        line = {"epsilon": spent, "noise_multiplier": self.noise_multiplier}
        # A mean of the clients' own rates would tell who joined.
        return line | ({"lr": current.config["lr"]} if self._config.privacy.hides_clients else {})

    def withholds(self, key: str) -> bool:
        return self._config.privacy.hides_clients and key.removeprefix("ema_") not in self._published

    def _multiplier_for_the_sum(self) -> float:
        """The sum's noise multiplier, such that the sum and the count together cost what `noise_multiplier` does."""
        left = self.noise_multiplier**-2 - (2 * self._count_noise) ** -2
        if left <= 0:
            raise InputError(
                f'privacy.clip = "adaptive" would spend all of ε on its count of clients, whose noise of '
                f"{self._count_noise:.3g} is not over half of the noise multiplier, {self.noise_multiplier:g}; "
                f"sample more clients, set privacy.count_noise = {self.noise_multiplier:g} or more, or fix the clip"
            )
        return left**-0.5


def private_steps(config: Config, clients: int) -> list[UpdateStep]:
    """The last steps of a private round among so many `clients`: clipping, and then noise."""
    clipping = Clipping(config, clients)
    return [clipping, GaussianNoise(config, clipping)]


def _generator(part: RoundPart, config: Config, *address: int | str) -> np.random.Generator | SecretGenerator:
    """A generator that follows from a secret in the memory of `part`, or on public data from the seed."""
    if not config.privacy.hides_clients:
        return numpy_rng(config.seed, *address)
    if "secret" not in part.memory:
        _store_bytes(part, "secret", secrets.token_bytes(32))
    return SecretGenerator(_stored_bytes(part, "secret"), *address)


def _store_bytes(part: RoundPart, key: str, content: bytes) -> None:
    part.memory[key] = {"bytes": torch.tensor(list(content), dtype=torch.uint8)}


def _stored_bytes(part: RoundPart, key: str) -> bytes:
    return bytes(part.memory[key]["bytes"].tolist()) if key in part.memory else b""
