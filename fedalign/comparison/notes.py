"""What a reader must know before quoting a comparison's tables."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from fedalign.comparison.arms import ArmResult
from fedalign.report.series import by_round
from fedalign.report.text import describe, show
from fedalign.runs.record import RunRecord

if TYPE_CHECKING:
    from fedalign.comparison.results import ComparisonResults

# A gain is steep if it is a point of accuracy or 1% of an error, and would close the gap within ten such spans.
_LEAST_GAIN, _SPANS = 0.01, 10


def warnings_of(comparison: "ComparisonResults") -> list[str]:
    warnings, sweep = list(comparison.plan.notes), comparison.sweep
    unscored = [arm.row.label for arm in comparison.arms if arm.runs and arm.score.name not in arm.values]
    if comparison.by_client and unscored:
        warnings.append(
            f"Some arms are personalised, so all are judged by client, but the runs of {'; '.join(unscored)} were "
            "not scored by client. Run the comparison again."
        )
    if sweep:
        # A sweep is meant to reach values that diverge, so each arm gets one line, and not one a seed.
        for others, lines in comparison.along(sweep).items():
            for cells in lines:
                if values := [value for value, cell in zip(sweep.values, cells, strict=True) if cell.diverged]:
                    where = f"{sweep.key} = " if sweep.key else ""
                    where += ", ".join(values) + (f", with {others}" if others else "")
                    warnings.append(f"{cells[0].row.arm} diverged at {where}.")
    if comparison.is_timed and (
        untimed := [arm.row.label for arm in comparison.arms if arm.runs and not arm.has_clock]
    ):
        warnings.append(f"No time to the target for {'; '.join(untimed)}: set a key of [clock] for every arm.")
    for arm in comparison.arms:
        warnings += _tuning_warnings(arm)
        for seed, outcome in zip(comparison.plan.seeds, arm.outcomes, strict=False):
            if outcome.error and not (sweep and outcome.status == "diverged"):
                warnings.append(f"{arm.row.label}, seed {seed}, {outcome.status}: {outcome.error}")
        if rejected := arm.rejected_replies:
            warnings.append(f"{arm.row.label}: the averages leave out replies that were rejected, {rejected:,} in all.")
    if not (comparison.window.tasks or comparison.window.best):
        warnings += [text for arms in comparison.groups().values() for text in _rising_warnings(arms)]
    return list(dict.fromkeys(warnings))


def _tuning_warnings(arm: ArmResult) -> Iterator[str]:
    label, tuning = arm.row.label, arm.tuning
    if tuning.chosen is None:
        yield f"{label}: {arm.problem}, so it has no result."
    elif tuning.untrained_best:
        yield (
            f"{label}: the tables show {describe(tuning.chosen.values)}, because the best candidate, "
            f"{describe(tuning.untrained_best.values)}, is not trained yet. Run the comparison again."
        )
    else:
        for key, side in tuning.edges():
            value = show(tuning.chosen.values[key])
            yield f"{label}: the best {key}, {value}, is the {side} tried; carry on with a larger --tune-steps."
    if rejected := sum(outcome.rejected_replies for outcome in tuning.outcomes):
        yield f"{label}, tuning: the runs leave out replies that were rejected, {rejected:,} in all."
    yield from (f"{label}, tuning, failed: {one.error}" for one in tuning.outcomes if one.status == "failed")


def _rising_warnings(arms: Sequence[ArmResult]) -> Iterator[str]:
    """A sentence on each of one setting's `arms` that is clearly behind another arm, but still gaining fast."""
    ahead: dict[str, list[str]] = {}
    gains: dict[str, str] = {}
    for arm in arms:
        if not (arm.baseline and (difference := arm.difference()) and not arm.problem and arm.lead()):
            continue
        score = arm.score
        behind, leader = (arm.baseline, arm) if arm.lead() > 0 else (arm, arm.baseline)
        quarters = [_last_quarters(run, score.path) for run in behind.judged_runs]
        if leader.is_centralised or not all(quarters):
            continue
        before, last = (fmean(seeds) for seeds in zip(*quarters, strict=True))
        gain, least = score.sign * (last - before), _LEAST_GAIN * (1 if score.format.is_share else abs(before))
        if gain >= max(least, abs(difference.mean) / _SPANS):
            ahead.setdefault(behind.row.label, []).append(leader.row.arm)
            gains[behind.row.label] = f"from {score.format.text(before)} to {score.format.text(last)}"
    for label, leaders in ahead.items():
        yield (
            f"{label} is still improving, {gains[label]} between the last two quarters of its rounds, so the lead of "
            f"{', '.join(leaders)} may be one of speed; run more rounds."
        )


def _last_quarters(run: RunRecord, path: str) -> tuple[float, ...]:
    """The mean score in the third quarter of the rounds and in the last; empty unless both were scored."""
    scores, end = by_round(run, path), run.config.rounds
    quarters = [[one for at, one in scores.items() if end * part < 4 * at <= end * (part + 1)] for part in (2, 3)]
    return tuple(map(fmean, quarters)) if all(quarters) else ()
