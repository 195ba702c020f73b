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
