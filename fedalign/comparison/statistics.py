"""Means over seeds, and paired differences with Student's t interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    mean: float
    sd: float | None
    count: int


@dataclass(frozen=True)
class Difference:
    """An arm minus its baseline, with the 95% interval where there is one."""

    mean: float
    low: float | None = None
    high: float | None = None
    p: float | None = field(default=None, compare=False)
    """Two-sided, from the paired t-test."""

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """The mean and sample standard deviation of the values that are known."""
    known = [value for value in values if value is not None]
    return Estimate(fmean(known), stdev(known) if len(known) > 1 else None, len(known)) if known else None


def paired_difference(arm: Sequence[float | None], baseline: Sequence[float | None]) -> Difference | None:
    """mean(d) ± t(0.975, n − 1) · sd(d) / √n over the per-seed differences d.

    None if any seed lacks a value: the seeds that survive are not a fair sample. One seed gives no interval, and nor
    do equal differences, which accuracy's coarse steps can produce by chance.
    """
    from scipy.special import stdtr, stdtrit

    differences = [a - b for a, b in zip(arm, baseline, strict=True) if a is not None and b is not None]
    if not differences or len(differences) < len(arm):
        return None
    mean, count = fmean(differences), len(differences)
    # Relative, since an error is in the units of the data.
    if count == 1 or stdev(differences) <= 1e-12 * max(abs(value or 0) for value in (*arm, *baseline)):
        return Difference(mean)
    error = stdev(differences) / math.sqrt(count)
    margin = float(stdtrit(count - 1, 0.975)) * error
    return Difference(mean, mean - margin, mean + margin, 2 * float(stdtr(count - 1, -abs(mean) / error)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values. Calling those under 0.05 clear keeps the chance of any false claim at 5% or less.

    Examples:
        >>> holm([0.01, 0.04, 0.03])
        [0.03, 0.06, 0.06]
    """
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return adjusted
