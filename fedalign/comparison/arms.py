"""One arm's results in one setting, and its verdict against the baseline."""

import filecmp
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from fedalign.comparison.folder import CellOutcome
from fedalign.comparison.measures import ROUNDS, TIME
from fedalign.comparison.plan import Row
from fedalign.comparison.statistics import Difference, Estimate, Speedup, estimate
from fedalign.comparison.tuning import Tuning
from fedalign.config.base import nearest
from fedalign.errors import InputError
from fedalign.report.series import by_round
from fedalign.report.words import in_words
from fedalign.runs.metrics import LABEL_UNITS, METRICS, Metric
from fedalign.runs.record import RunRecord
from fedalign.simulation.result import Run

_SAME_WORK = 0.1


@dataclass
class ArmResult:
    """The results of one arm in one setting of a comparison.

    Attributes:
        row: The arm's name in `row.arm`, and its setting in `row.group`.
        tuning: How each candidate did, and the one that was chosen.
        outcomes: How each seed's run ended.
        values: For each measure's name, a value for each seed. None marks a seed that has no value.
        baseline: The arm that this arm is compared with. None for the baseline itself.
        target: The score to which `rounds_to_target` and `time_to_target` count.
        score: The measure that `estimate`, `difference` and `verdict` go by, unless they are given another's name.
            They raise InputError for a name that is not one of the comparison's measures.
        speedup: With a clock, the baseline's time to the target over this arm's: a `ratio` from `low` to `high`.
    """

    row: Row
    tuning: Tuning
    outcomes: list[CellOutcome]
    values: dict[str, list[float | None]] = field(default_factory=dict)
    baseline: "ArmResult | None" = field(default=None, repr=False)
    target: float | None = None
    score: Metric = METRICS["accuracy"]
    speedup: Speedup | None = None
    measures: Mapping[str, Metric] = field(default_factory=dict, repr=False)
    judged_runs: list[RunRecord] = field(default_factory=list, repr=False)
    differences: dict[str, Difference] = field(default_factory=dict, repr=False)
    by_moving_average: bool = False

    @property
    def name(self) -> str:
        """The arm's name as tables and plots show it."""
        return in_words(self.row.arm)

    @property
    def label(self) -> str:
        """The arm's `name`, with its setting if there are several."""
        return f"{self.name} ({in_words(self.row.group)})" if self.row.group else self.name

    @property
    def runs(self) -> list[Run]:
        """The runs of the seeds that completed."""
        return [outcome.run for outcome in self.outcomes if outcome.run]

    @property
    def folders(self) -> tuple[Path, ...]:
        return tuple(run.path for run in self.runs)

    @property
    def is_centralised(self) -> bool:
        """Whether the arm trains on the pooled data, which shows what is possible and is no rival."""
        return any(run.config.strategy.name == "centralised" for run in self.runs)

    @property
    def rejected_replies(self) -> int:
        return sum(outcome.rejected_replies for outcome in self.outcomes)

    @property
    def diverged(self) -> bool:
        """Whether some seed diverged, or every candidate did in tuning."""
        statuses = {trial.status for trial in self.tuning.trials}
        return statuses == {"diverged"} or any(outcome.status == "diverged" for outcome in self.outcomes)

    @property
    def problem(self) -> str:
        """Why some seeds have no result, or "" if all have."""
        if self.tuning.chosen is None:
            statuses = {trial.status for trial in self.tuning.trials}
            if statuses == {"diverged"}:
                return "every candidate diverged"
            return "tuning failed" if "failed" in statuses else "tuning unfinished"
        counts = Counter(outcome.status for outcome in self.outcomes if not outcome.run)
        total = len(self.outcomes)
        return ", ".join(
            status if count == total else f"{count} of {total} {status}" for status, count in counts.items()
        )

    @property
    def has_clock(self) -> bool:
        return "clock" in self.values

    @property
    def has_other_rounds(self) -> bool:
        """Whether a round is another amount of work than the baseline's, because one of the two is asynchronous."""
        return self._work_differs(in_all=False)

    @property
    def has_other_work(self) -> bool:
        """Whether asynchrony makes the whole run another amount of work. The final score then gets no verdict."""
        return self._work_differs(in_all=True)

    def updates(self, *, in_all: bool = True) -> float:
        """How many times a client trains in all of the config's rounds, or in one round."""
        # An asynchronous run's first round also starts the clients that are still at work when the run ends.
        counts = [list(by_round(run, "clients").values()) or [0] for run in self.runs]
        return fmean(fmean(each[1:] or each) for each in counts) * (self.runs[0].config.rounds if in_all else 1)

    def _work_differs(self, *, in_all: bool) -> bool:
        if not (self.runs and self.baseline and self.baseline.runs):
            return False
        pair = self, self.baseline
        is_asynchronous = any("staleness" in arm.values for arm in pair)
        return is_asynchronous and not math.isclose(*(arm.updates(in_all=in_all) for arm in pair), rel_tol=_SAME_WORK)

    def estimate(self, name: str = "") -> Estimate | None:
        """The `mean`, `sd` and `count` of the measure `name` over the seeds. None if no seed has a value.

        The rounds and the time to the target are None if any seed missed it, since the other seeds are the quick ones.
        The time is a geometric mean with no `sd`, so that the ratio of two arms' times is the speed-up.
        """
        name = self._measure(name).name
        values = self.values.get(name, [])
        known = [value for value in values if value is not None]
        if name in (ROUNDS, TIME) and len(known) < len(values):
            return None
        if name == TIME and known:
            return Estimate(geometric_mean(known) if all(known) else 0.0, None, len(known))
        return estimate(known)

    def seeds_with(self, name: str) -> int:
        """How many seeds have a value for the measure `name`."""
        return sum(value is not None for value in self.values.get(name, []))

    def difference(self, name: str = "") -> Difference | None:
        """The `mean` difference from the baseline, paired by seed, and its corrected interval from `low` to `high`."""
        return self.differences.get(self._measure(name).name)

    def lead(self, name: str = "") -> int:
        """1 if the arm is clearly better than its baseline in the measure `name`, −1 if clearly worse, and else 0."""
        if name == TIME:
            return self.speedup.lead if self.speedup else 0
        difference = self.difference(name)
        if difference is None or not difference.is_clear:
            return 0
        return 1 if self._measure(name).sign * difference.mean > 0 else -1

    def verdict(self, name: str = "") -> str:
        """How the arm compares with its baseline, such as "higher", "lower error" or "no clear difference"."""
        measure = self._measure(name)
        name = measure.name
        if self.problem:
            return self.problem
        if self.baseline is None:
            return "baseline"
        if self.folders == self.baseline.folders:
            return "same runs as baseline"
        if (self.speedup if name == TIME else self.difference(name)) is None:
            return f"no claim: {self._why_no_claim(self.baseline, name)}"
        if name == TIME:
            direction = "sooner" if self.lead(name) > 0 else "later"
        elif self.values[name] == self.baseline.values[name] and all(map(_same_model, self.runs, self.baseline.runs)):
            return "identical to baseline"
        else:
            direction = "higher" if self.differences[name].mean > 0 else "lower"
        if len(self.outcomes) == 1:
            return "no claim: one seed"
        if not self.lead(name):
            return "no clear difference"
        # A bare "higher" would be read as better.
        if measure.format == LABEL_UNITS:
            return f"{direction} error"
        return f"{direction} {measure.noun}" if name == self.score.name and measure.better == "lower" else direction

    def _why_no_claim(self, baseline: "ArmResult", name: str) -> str:
        if baseline.problem:
            return "baseline incomplete"
        if name == TIME:
            return "target not reached" if self.has_clock and baseline.has_clock else "no clock"
        return "unequal work" if self.has_other_work else "not measured"

    def _measure(self, name: str) -> Metric:
        if not name or name == self.score.name:
            return self.score
        if name not in self.measures:
            guess = nearest(name, self.measures)
            hint = f"did you mean {guess!r}? " if guess else ""
            raise InputError(
                f"this comparison has no metric {name!r}; {hint}This arm has {', '.join(self.values) or 'no results'}, "
                "and eval.metrics adds others"
            )
        return self.measures[name]


def _same_model(first: Run, second: Run) -> bool:
    files = first.model_path, second.model_path
    return all(file.exists() for file in files) and filecmp.cmp(*files, shallow=False)
