"""A comparison's results, worked out afresh from its plan and its cells."""

import filecmp
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedalign.comparison.folder import Outcome, Outcomes, read_plan
from fedalign.comparison.measures import measure
from fedalign.comparison.plan import Plan, Row, Sweep, find_sweep
from fedalign.comparison.rising import rising_warnings
from fedalign.comparison.statistics import Difference, Estimate, estimate, holm, paired_difference
from fedalign.comparison.tuning import Tuning, choose
from fedalign.report.memorised import ADVICE, memorised_in
from fedalign.report.series import Window, has_moving_average, judged_path, keeps_local
from fedalign.report.text import show
from fedalign.runs.metrics import LABEL_UNITS, METRICS, Metric, client_metrics
from fedalign.runs.metrics.formats import rounded_up
from fedalign.runs.record import Run
from fedalign.util.extras import require


@dataclass
class ArmResult:
    """One arm in one group. `values` has a list for each measure, with an entry for each seed."""

    row: Row
    tuning: Tuning
    outcomes: list[Outcome]
    values: dict[str, list[float | None]] = field(default_factory=dict)
    baseline: "ArmResult | None" = field(default=None, repr=False)
    target: float | None = None
    holm: dict[str, float] = field(default_factory=dict)
    """Under `--holm`, the adjusted p-value of each measure's difference from the baseline."""
    score: Metric = METRICS["accuracy"]
    """The measure that `estimate`, `difference` and `verdict` go by unless they are given another's name."""

    @property
    def runs(self) -> list[Run]:
        """The seeds that completed."""
        return [outcome.run for outcome in self.outcomes if outcome.run]

    @property
    def by_moving_average(self) -> bool:
        """Whether its score is that of `eval.ema`."""
        return any(map(has_moving_average, self.runs))

    @property
    def keeps_local(self) -> bool:
        """Whether its clients keep some of the model to themselves."""
        return any(map(keeps_local, self.runs))

    @property
    def _is_bound(self) -> bool:
        """Whether it trains on the pooled data, which shows what is possible and is no rival."""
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

    def estimate(self, name: str = "") -> Estimate | None:
        return estimate(self.values.get(name or self.score.name, []))

    def difference(self, name: str = "") -> Difference | None:
        name = name or self.score.name
        if self.baseline is None or name not in self.values or name not in self.baseline.values:
            return None
        return paired_difference(self.values[name], self.baseline.values[name])

    def verdict(self, name: str = "") -> str:
        """How the arm compares with its baseline. An error's verdict says so, lest "higher" be read as better."""
        name = name or self.score.name
        if self.problem:
            return self.problem
        if self.baseline is None:
            return "baseline"
        if [run.path for run in self.runs] == [run.path for run in self.baseline.runs]:
            return "same runs as baseline"
        if (difference := self.difference(name)) is None:
            return "no claim: baseline incomplete" if self.baseline.problem else "no claim: not measured"
        if self.values[name] == self.baseline.values[name] and all(map(_same_model, self.runs, self.baseline.runs)):
            return "identical to baseline"
        if len(self.outcomes) == 1:
            return "no claim: one seed"
        if not difference.is_clear or self.holm.get(name, 0) >= 0.05:
            return "no clear difference"
        is_error = name in METRICS and METRICS[name].format == LABEL_UNITS
        return ("higher" if difference.mean > 0 else "lower") + " error" * is_error


def _same_model(first: Run, second: Run) -> bool:
    files = first.model_path, second.model_path
    return all(file.exists() for file in files) and filecmp.cmp(*files, shallow=False)


@dataclass(frozen=True)
class Comparison:
    """A comparison's folder, its plan, the rounds that are scored, and a result for each arm in each setting."""

    path: Path
    plan: Plan = field(repr=False)
    window: Window = field(repr=False)
    arms: list[ArmResult] = field(repr=False)

    def _repr_html_(self) -> str:
        from fedalign.comparison.page import build_page

        return build_page(self)[0]._embedded()

    @property
    def score(self) -> Metric:
        """The metric by which the arms are tuned and judged: accuracy, or in regression RMSE."""
        return METRICS[self.plan.score]

    def groups(self) -> dict[str, list[ArmResult]]:
        groups: dict[str, list[ArmResult]] = {}
        for arm in self.arms:
            groups.setdefault(arm.row.group, []).append(arm)
        return groups

    @property
    def sweep(self) -> Sweep | None:
        """Set if the groups are the values of one numeric key."""
        return find_sweep(arm.row.group for arm in self.arms)

    def along(self, sweep: Sweep) -> dict[str, list[ArmResult]]:
        """For each arm, its results in the order of the values of `sweep`."""
        cells = {(arm.row.arm, arm.row.group): arm for arm in self.arms}
        return {label: [cells[label, group] for group in sweep.values] for label in dict(cells.keys())}

    def frame(self) -> Any:
        """A pandas frame with a row for each arm, setting and seed, and a column for each measure."""
        require("pandas", "frame()")
        import pandas

        frame = pandas.DataFrame(self.seed_records())
        frame.attrs["labels"] = {name: METRICS[name].label for name in frame if name in METRICS}
        return frame

    def seed_records(self) -> Iterator[dict[str, object]]:
        """The rows of `frame` and of seeds.csv."""
        for arm in self.arms:
            for index, seed in enumerate(self.plan.seeds):
                outcome = arm.outcomes[index] if arm.outcomes else None
                yield {
                    "setting": arm.row.group,
                    "arm": arm.row.arm,
                    "seed": seed,
                    "status": outcome.status if outcome else arm.problem,
                    "rejected_replies": outcome and outcome.rejected_replies,
                    "folder": outcome and outcome.path.relative_to(self.path).as_posix(),
                } | {name: values[index] for name, values in arm.values.items()}

    def warnings(self) -> list[str]:
        """What a reader must know before quoting the table."""
        warnings, sweep = list(self.plan.notes), self.sweep
        unscored = [arm for arm in self.arms if arm.runs and client_metrics(self.score)[0].name not in arm.values]
        if unscored and any(arm.keeps_local for arm in self.arms):
            warnings.append(
                "Personalised arms are best judged by client; set eval.clients = true to score all arms so."
            )
        if sweep:
            # A sweep is meant to reach values that diverge, so each arm gets one line, and not one a seed.
            for label, cells in self.along(sweep).items():
                if values := [sweep.values[cell.row.group] for cell in cells if cell.diverged]:
                    warnings.append(f"{label} diverged at {sweep.key} = {', '.join(values)}.")
        for arm in self.arms:
            label, chosen = arm.row.label, arm.tuning.chosen
            for key, side in arm.tuning.edges():
                value = show(chosen.values[key] if chosen else None)
                warnings.append(f"{label}: the best {key}, {value}, is the {side} tried; widen the grid.")
            if chosen is None:
                warnings.append(f"{label}: {arm.problem}, so it has no result.")
            for seed, outcome in zip(self.plan.seeds, arm.outcomes, strict=False):
                if outcome.error and not (sweep and outcome.status == "diverged"):
                    warnings.append(f"{label}, seed {seed}, {outcome.status}: {outcome.error}")
            if rejected := arm.rejected_replies:
                warnings.append(f"{label}: the averages leave out replies that were rejected, {rejected:,} in all.")
            tried = arm.tuning.outcomes
            if rejected := sum(outcome.rejected_replies for outcome in tried):
                warnings.append(f"{label}, tuning: the runs leave out replies that were rejected, {rejected:,} in all.")
            warnings += [f"{label}, tuning, failed: {outcome.error}" for outcome in tried if outcome.status == "failed"]
        if overfitted := [arm.row.label for arm in self.arms if any(map(memorised_in, arm.runs))]:
            warnings.append(
                f"Calibrated figures may mislead for {'; '.join(overfitted)}: they were fitted on training examples "
                f"that the models had partly memorised. {ADVICE}"
            )
        if not self.window.tasks:
            warnings += [text for arms in self.groups().values() for text in rising_warnings(arms)]
        return list(dict.fromkeys(warnings))


def load_comparison(path: str | os.PathLike[str]) -> Comparison:
    """Read the comparison folder at `path`, finished or not, and compute each arm's results from its runs."""
    folder = Path(path).expanduser()
    plan = read_plan(folder)
    outcomes = Outcomes(folder, plan)
    arms = []
    for row in plan.rows:
        tuning = choose(row, outcomes)
        reported = [outcomes[name] for name in tuning.chosen.reported] if tuning.chosen else []
        arms.append(ArmResult(row, tuning, reported, score=METRICS[plan.score]))
    comparison = Comparison(folder, plan, Window.common_to([run for arm in arms for run in arm.runs]), arms)
    for group in comparison.groups().values():
        baseline = next((arm for arm in group if arm.row.baseline), group[0])
        target = None if comparison.window.tasks else plan.target or _default_target(baseline, comparison.window)
        for arm in group:
            arm.baseline, arm.target = None if arm is baseline else baseline, target
            seeds = [measure(outcome.run, comparison.window, target) if outcome.run else {} for outcome in arm.outcomes]
            names = dict.fromkeys(name for figures in seeds for name, value in figures.items() if value is not None)
            arm.values = {name: [figures.get(name) for figures in seeds] for name in names}
    for name in dict.fromkeys(name for arm in arms for name in arm.values) if plan.holm else ():
        tested = [(arm, one.p) for arm in arms if (one := arm.difference(name)) and one.p is not None]
        for (arm, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
            arm.holm[name] = adjusted
    return comparison


def _default_target(baseline: ArmResult, window: Window) -> float | None:
    """The worst score at which a seed of the baseline ends, eased to a whole percentage or to three digits."""
    scores = [score for run in baseline.runs if (score := window.last(run, judged_path(run))) is not None]
    if not scores:
        return None
    if baseline.score.better == "lower":
        return rounded_up(max(scores), 3)
    return math.floor(100 * min(scores) + 1e-9) / 100
