"""Means over seeds, and paired differences with Student's t interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    mean: float
    sd: float | None
    count: int


@dataclass(frozen=True)
class Difference:
    """An arm minus its baseline, with an interval if there are several seeds.

    The interval is widened by Bonferroni's method, so that those of all the `comparisons` hold together with a chance
    of 95% or more.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    comparisons: int = 1

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """The mean and sample standard deviation of the values that are known."""
    known = [value for value in values if value is not None]
    return Estimate(fmean(known), stdev(known) if len(known) > 1 else None, len(known)) if known else None


def paired_difference(
    arm: Sequence[float | None], baseline: Sequence[float | None], *, comparisons: int = 1, step: float | None = None
) -> Difference | None:
    """mean(d) ± t(1 − 0.025 / `comparisons`, n − 1) · sd(d) / √n over the per-seed differences d.

    None if any seed lacks a value: the seeds that survive are not a fair sample. One seed gives no interval, and nor
    do differences that are all zero.

    A measure that moves in steps, as accuracy does, can give equal differences by chance. Their spread is then taken
    as if one seed had differed by one `step`. An unknown step is taken to be the largest possible, the difference.
    """
    from scipy.special import stdtrit

    differences = [a - b for a, b in zip(arm, baseline, strict=True) if a is not None and b is not None]
    if not differences or len(differences) < len(arm):
        return None
    mean, count = fmean(differences), len(differences)
    # Relative, since an error is in the units of the data.
    rounding = 1e-12 * max(abs(value or 0) for value in (*arm, *baseline))
    if count == 1 or max(map(abs, differences)) <= rounding:
        return Difference(mean)
    if (spread := stdev(differences)) <= rounding:
        spread = (abs(mean) if step is None else step) / math.sqrt(count)
    margin = float(stdtrit(count - 1, 1 - 0.025 / comparisons)) * spread / math.sqrt(count)
    return Difference(mean, mean - margin, mean + margin, comparisons)


@dataclass(frozen=True)
class Speedup:
    """How many times sooner than its baseline an arm reached a target: the geometric mean of the seeds' ratios.

    Where some run never got there, the true `ratio` is only known to be "at least" or "at most" this, which `bound`
    says. One end of the interval is then infinite or zero.
    """

    ratio: float
    low: float | None = None
    high: float | None = None
    bound: str = ""
    comparisons: int = 1

    @property
    def lead(self) -> int:
        """1 if the interval lies above 1, −1 if it lies below, and else 0."""
        return 0 if self.low is None or self.high is None else (self.low > 1) - (self.high < 1)


Timed = tuple[float | None, float]
"""When a run reached the target, or None if it never did, and when the run ended."""


def paired_speedup(
    arm: Sequence[Timed], baseline: Sequence[Timed], *, comparisons: int = 1, step: float | None = None
) -> Speedup | None:
    """The `paired_difference` of the times' logarithms, as a ratio. `step` is the least change in a logarithm.

    A run that never reached the target would have needed longer than it lasted, so its end stands in as a bound. None
    if both sides have such a run, since nothing then bounds the ratio, or if some run took no time.
    """
    arm_missed, baseline_missed = (any(reached is None for reached, _ in side) for side in (arm, baseline))
    times = [[end if reached is None else reached for reached, end in side] for side in (baseline, arm)]
    if (arm_missed and baseline_missed) or min(times[0] + times[1]) <= 0:
        return None
    slow, fast = ([math.log(time) for time in side] for side in times)
    found = paired_difference(slow, fast, comparisons=comparisons, step=step)
    assert found
    bound = "at most" if arm_missed else "at least" if baseline_missed else ""
    if found.low is None or found.high is None:
        return Speedup(math.exp(found.mean), bound=bound)
    # Two seeds and many comparisons can give an interval too wide for a float.
    low, high = (math.exp(end) if end < 700 else math.inf for end in (found.low, found.high))
    return Speedup(
        math.exp(found.mean), 0 if arm_missed else low, math.inf if baseline_missed else high, bound, comparisons
    )
