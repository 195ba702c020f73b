"""Ways to choose a group's units. They keep what they remember in the step's memory, as `GROUP/key`."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedalign.config.plasticity import CbpSettings, RedoSettings, SnrSettings, UnitResetSettings
from fedalign.neurons import UnitGroup
from fedalign.resets.step import ResetStep

# A product such as 0.1 × 30 may round to just under the whole number that it stands for.
_ROUNDING = 1e-9


class Selector:
    remembers: ClassVar[bool] = False
    """Whether the selector must observe every round, and not only the rounds in which it chooses."""

    def observe(self, step: ResetStep, group: UnitGroup) -> None:
        pass

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        """The indices of the units to reset, best candidate first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Ranked(Selector):
    """A fixed share of each layer: the top, the bottom, or at random."""

    settings: UnitResetSettings

    def count(self, group: UnitGroup) -> int:
        return math.floor(self.settings.fraction * group.size + 0.5 + _ROUNDING)

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        if self.settings.select == "random":
            return torch.randperm(group.size, generator=step.generator)[: self.count(group)]
        scores = _scores(step, group, self.settings.score)
        return scores.argsort(descending=self.settings.select == "top", stable=True)[: self.count(group)]


@dataclass(frozen=True)
class Dormant(Selector):
    """ReDo: units with s / mean(s) ≤ τ, for the mean absolute activation s (Sokar et al., arXiv 2302.12902)."""

    settings: RedoSettings

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        scores = _scores(step, group, self.settings.score)
        order = scores.argsort(stable=True)
        return order[scores[order] <= self.settings.tau * scores.mean()]


@dataclass(frozen=True)
class Silent(Selector):
    """Round-level SNR: units silent for a examples, with (1−p)^a ≤ η (Farias and Jozefiak, arXiv 2410.20098).

    A silence is counted in whole rounds on all clients; p is the firing rate in the window before it began.
    Counted example by example, silences reset healthy units; with large rounds η hardly matters.
    With `percentile`, the unit's last silences set the threshold instead, those of no rounds included.
    """

    settings: SnrSettings
    min_rounds: int
    remembers = True

    def observe(self, step: ResetStep, group: UnitGroup) -> None:
        activity, window = step.activity(group.name), self.settings.window
        fired, seen = (_recall(step, group, key, window, group.size) for key in ("fired", "seen"))
        for history, latest in ((fired, activity.fired), (seen, activity.examples)):
            history.copy_(history.roll(1, 0))
            history[0] = latest
        active = activity.fired > 0
        if self.settings.percentile:
            # Each firing ends a silence, which may have lasted no rounds at all.
            past = _recall(step, group, "past_silences", window, group.size)
            past[:, active] = past.roll(1, 0)[:, active]
            past[0, active] = _recall(step, group, "silent_rounds", group.size)[active]
            _recall(step, group, "firings", group.size).add_(active)
        _recall(step, group, "rate", group.size)[active] = (fired.sum(0) / seen.sum(0))[active]
        _recall(step, group, "silent_examples", group.size).add_(activity.examples)[active] = 0
        _recall(step, group, "silent_rounds", group.size).add_(1)[active] = 0

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        rate, examples, rounds = (
            _recall(step, group, key, group.size) for key in ("rate", "silent_examples", "silent_rounds")
        )
        too_long = (1 - rate) ** examples <= self.settings.eta
        if percentile := self.settings.percentile:
            past = _recall(step, group, "past_silences", self.settings.window, group.size)
            unrecorded = torch.arange(len(past))[:, None] >= _recall(step, group, "firings", group.size)
            too_long = rounds > past.masked_fill(unrecorded, math.nan).nanquantile(percentile / 100, dim=0)
        unlikely = torch.where(rate > 0, too_long, examples >= self.settings.grace_examples)
        return (unlikely & (rounds >= self.min_rounds)).nonzero().flatten()


@dataclass(frozen=True)
class PastThreshold(Selector):
    """SNR as in its authors' code, counted in rounds: units whose silence has reached a threshold of their own.

    After each window, a unit's threshold falls to a percentile of the silences that ended in it, by a firing or by
    this reset. If that percentile is no lower, the threshold grows by a factor.
    """

    settings: SnrSettings
    min_rounds: int
    remembers = True

    def observe(self, step: ResetStep, group: UnitGroup) -> None:
        threshold, ended = self._lasting(step, group)
        if step.round > 1 and (step.round - 1) % len(ended) == 0:
            share = (self.settings.threshold_percentile or 100) / 100
            # Rounds in which no silence ended hold 0, so they sort first, and a unit that had none gets 0.
            counts = (ended > 0).sum(0)
            places = len(ended) - counts + (share * counts - _ROUNDING).ceil().long() - 1
            usual = ended.sort(0).values.gather(0, places[None])[0]
            threshold.copy_(torch.where(usual < threshold, usual, self.settings.threshold_growth * threshold))
            threshold.clamp_(min=self.min_rounds)
            ended.zero_()
        silence, active = _recall(step, group, "silent_rounds", group.size), step.activity(group.name).fired > 0
        ended[(step.round - 1) % len(ended), active] = silence[active]
        silence.add_(1)[active] = 0

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        (threshold, ended), silence = self._lasting(step, group), _recall(step, group, "silent_rounds", group.size)
        chosen = (silence >= threshold).nonzero().flatten()
        ended[(step.round - 1) % len(ended), chosen] = silence[chosen]
        return chosen

    def _lasting(self, step: ResetStep, group: UnitGroup) -> tuple[Tensor, Tensor]:
        """The thresholds, and the silence that ended in each round of the window. `forget` spares their keys."""
        threshold = _recall(step, group, "lasting/threshold", group.size).clamp_(min=self.min_rounds)
        return threshold, _recall(step, group, "lasting/ended", self.settings.window, group.size)


@dataclass(frozen=True)
class Mature(Selector):
    """Continual Backprop: a share of the mature units, by running utility (Dohare et al., Nature 632).

    u ← d·u + (1−d)·mean|h|·mean|w_out|, and units are ranked by u / (1 − d^age). The paper counts in steps, and the
    defaults for rounds are ours. As in the authors' code, no mean is added to the next layer's bias by default.
    """

    settings: CbpSettings
    remembers = True

    def count(self, group: UnitGroup) -> int:
        """The most units that one reset can take."""
        return math.ceil(self.settings.fraction * group.size - _ROUNDING)

    def observe(self, step: ResetStep, group: UnitGroup) -> None:
        utility = _recall(step, group, "utility", group.size)
        utility.lerp_(_scores(step, group, self.settings.score), 1 - self.settings.decay)
        _recall(step, group, "age", group.size).add_(1)

    def choose(self, step: ResetStep, group: UnitGroup) -> Tensor:
        utility, age = (_recall(step, group, key, group.size) for key in ("utility", "age"))
        mature = (age >= self.settings.maturity).nonzero().flatten()
        owed = _recall(step, group, "owed").add_(self.settings.fraction * len(mature))
        count = math.floor(float(owed) + _ROUNDING)
        owed.sub_(count)
        if self.settings.select == "random":
            return mature[torch.randperm(len(mature), generator=step.generator)[:count]]
        corrected = utility[mature] / (1 - self.settings.decay ** age[mature])
        return mature[corrected.argsort(descending=self.settings.select == "top", stable=True)[:count]]


def forget(memory: dict[str, Tensor], group: str, units: Tensor) -> None:
    """Clear the firing rate, silence, age and utility of `units`, which a reset has changed."""
    for key, tensor in memory.items():
        if key.rpartition("/")[0] == group and tensor.ndim:
            tensor[..., units] = 0


def _recall(step: ResetStep, group: UnitGroup, key: str, *shape: int) -> Tensor:
    return step.memory.setdefault(f"{group.name}/{key}", torch.zeros(shape, dtype=torch.float64))


def _scores(step: ResetStep, group: UnitGroup, score: str) -> Tensor:
    magnitude = step.activity(group.name).magnitude
    if score == "activation":
        return magnitude
    outgoing = torch.cat([axis.read(step.state[axis.tensor]) for axis in group.with_role("outgoing")], dim=1)
    return magnitude * outgoing.abs().cpu().double().mean(1)
