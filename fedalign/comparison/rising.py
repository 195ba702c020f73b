"""Notice a verdict that longer runs might overturn."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from fedalign.report.series import by_round, judged_path
from fedalign.runs.record import Run

if TYPE_CHECKING:
    from fedalign.comparison.results import ArmResult

# A gain is steep if it is a point of accuracy or 1% of an error, and would close the gap within ten such spans.
_LEAST_GAIN, _SPANS = 0.01, 10


def rising_warnings(arms: Sequence["ArmResult"]) -> Iterator[str]:
    """For one group's `arms`: a sentence on each that is clearly behind another, and still gaining fast."""
    ahead: dict[str, list[str]] = {}
    gains: dict[str, str] = {}
    for arm in arms:
        if not (arm.baseline and (difference := arm.difference()) and arm.verdict().startswith(("higher", "lower"))):
            continue
        score = arm.score
        behind, leader = (arm.baseline, arm) if score.sign * difference.mean > 0 else (arm, arm.baseline)
        quarters = [_last_quarters(run) for run in behind.runs]
        if leader._is_bound or not all(quarters):
            continue
        before, last = (fmean(seeds) for seeds in zip(*quarters, strict=True))
        gain, least = score.sign * (last - before), _LEAST_GAIN * (1 if score.format.is_share else before)
        if gain >= max(least, abs(difference.mean) / _SPANS):
            ahead.setdefault(behind.row.label, []).append(leader.row.arm)
            gains[behind.row.label] = f"from {score.format.text(before)} to {score.format.text(last)}"
    for label, leaders in ahead.items():
        yield (
            f"{label} is still improving, {gains[label]} between the last two quarters of its rounds, so the lead of "
            f"{', '.join(leaders)} may be one of speed; run more rounds."
        )


def _last_quarters(run: Run) -> tuple[float, ...]:
    """The mean score in the third quarter of the rounds and in the last; empty unless both were scored."""
    scores, end = by_round(run, judged_path(run)), run.config.rounds
    quarters = [[one for at, one in scores.items() if end * part < 4 * at <= end * (part + 1)] for part in (2, 3)]
    return tuple(map(fmean, quarters)) if all(quarters) else ()
