"""Differential privacy for clients: DP-FedAvg (McMahan et al., arXiv 1710.06963).

The adaptive clip is that of Andrew et al., arXiv 1905.03871. `fedalign.strategies.privacy.checks` refuses whatever else
would let a client's data reach the model.
"""

import math

import numpy as np
import torch

from fedalign.config.privacy import PrivacySettings
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng
from fedalign.strategies.client_store import Stateful
from fedalign.strategies.privacy.accounting import epsilon, noise_for
from fedalign.strategies.updates import Round, Update
from fedalign.util.extras import require

_CLIP_LR = 0.2


class PrivateMean(Stateful):
    """Samples a round's clients, and gives (Σ clipped deltas + N(0, (z·clip)²)) / the expected cohort as their mean.

    Every client has the same weight. One that drops out or is rejected adds zero, and changes nothing else.

    Args:
        settings: The config's `privacy` section, which must be on.
        clients: How many there are, which is public.
        rate: The chance that a client is sampled in a round.
        dropout: The chance that it then drops out.
        rounds: How many a target ε must last for.
        seed: Fixes the cohorts and the noise.
    """

    def __init__(
        self, settings: PrivacySettings, clients: int, rate: float, dropout: float, rounds: int, seed: int
    ) -> None:
        require("dp_accounting", "[privacy]", "dp-accounting")
        self._settings, self._seed, self._clients, self._rate = settings, seed, clients, rate
        # The accountant takes no credit for drop-outs, since a real client's would not be secret.
        self._expected = clients * rate * (1 - dropout)
        self.noise_multiplier = settings.noise_multiplier or noise_for(settings.epsilon, rate, rounds, settings.delta)
        self._count_noise = settings.count_noise or self._expected / 20
        self._sum_multiplier = self._left_for_the_sum() if settings.clip == "adaptive" else self.noise_multiplier

    def sample(self, number: int) -> list[int]:
        """The clients of round `number`. Each joins by a coin of its own, so there may be none."""
        return np.flatnonzero(numpy_rng(self._seed, "cohort", number).random(self._clients) < self._rate).tolist()

    def begin(self, current: Round) -> None:
        """Start the `current` round's sum."""
        if self._settings.clip != "adaptive":
            self._clip = self._settings.clip
        else:
            self._clip = self.memory["clip"]["next"].item() if self.memory else self._settings.initial_clip
        weights = [current.start[name] for name in current.parameters]
        # In float32, the norm of ten million entries can be wrong by a part in a thousand.
        self._sum = weights[0].new_zeros(sum(map(torch.numel, weights)), dtype=torch.float64)
        self._unclipped, self._parameters = self._sum.new_zeros(()), current.parameters

    def add(self, update: Update) -> None:
        """Add the client's delta, scaled down to the clip if it is longer."""
        delta = torch.cat([update.change[name].ravel() for name in self._parameters]).double()
        norm = delta.norm()
        self._sum.addcmul_(delta, self._clip / norm.clamp(min=self._clip))
        self._unclipped += norm <= self._clip

    def release(self, current: Round) -> Round:
        """All that an aggregator may know of the `current` round. It has the noisy mean, and names no client."""
        rng = numpy_rng(self._seed, "privacy noise", current.number)
        noise = torch.from_numpy(rng.normal(0, self._sum_multiplier * self._clip, len(self._sum)))
        sums = self._sum.add_(noise.to(self._sum.device)).split(
            [current.start[one].numel() for one in self._parameters]
        )
        released = Round(current.number, current.start, current.parameters, [], [], current.frozen, mask=current.mask)
        released.config, released.previous, released.examples = current.config, current.previous, self._expected
        # Buffers and frozen entries get no noise, so they take nothing from the clients either.
        released._change_sum = {name: torch.zeros_like(tensor).double() for name, tensor in current.start.items()}
        for name, total in zip(self._parameters, sums, strict=True):
            total = total.view_as(current.start[name]).to(torch.promote_types(current.start[name].dtype, torch.float32))
            released._change_sum[name] = total.masked_fill(current.frozen[name], 0) if name in current.frozen else total
        if self._settings.clip == "adaptive":
            # Each client votes ±½, so that one who is absent moves the count by no more than that.
            votes = self._unclipped.item() - current.accepted / 2 + rng.normal(0, self._count_noise)
            following = self._clip * math.exp(-_CLIP_LR * votes / self._expected)
            self.memory["clip"] = {"next": torch.tensor(following, dtype=torch.float64)}
        return released

    def metrics(self, current: Round) -> dict[str, float]:
        """For the `current` round's line. The share of clients that were clipped is exact, and so not private."""
        spent = epsilon(self.noise_multiplier, self._rate, current.number, self._settings.delta)
        line = {"epsilon": spent, "noise_multiplier": self.noise_multiplier, "clip": self._clip}
        return line | ({"clipped": 1 - self._unclipped.item() / current.accepted} if current.accepted else {})

    def _left_for_the_sum(self) -> float:
        """The sum's multiplier, such that it and the noisy count together cost what `noise_multiplier` does."""
        left = self.noise_multiplier**-2 - (2 * self._count_noise) ** -2
        if left <= 0:
            raise InputError(
                f'privacy.clip = "adaptive" would spend all of ε on its count of clients, whose noise of '
                f"{self._count_noise:.3g} is not over half of the noise multiplier, {self.noise_multiplier:g}; "
                f"sample more clients, set privacy.count_noise = {self.noise_multiplier:g} or more, or fix the clip"
            )
        return left**-0.5
