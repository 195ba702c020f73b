"""A comparison's results, worked out afresh from its plan and its cells."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.folder import Outcomes, read_plan
from fedalign.comparison.measures import MOVED_IN, ON_UNSEEN, ROUNDS, TIME, default_target, measures
from fedalign.comparison.notes import warnings_of
from fedalign.comparison.plan import Plan
from fedalign.comparison.statistics import Timed, paired_difference, paired_speedup
from fedalign.comparison.sweep import Sweep, find_sweep
from fedalign.comparison.tuning import among_trained, choose
from fedalign.report.series import Window, all_metrics, all_scores, as_judged, by_round
from fedalign.runs.metrics import LABEL_UNITS, METRICS, Metric, main_score
from fedalign.runs.record import RunRecord
from fedalign.util.imports import require

_USUAL_SCORES = ("accuracy", "rmse", "mae", "r2")


@dataclass(frozen=True)
class ComparisonResults:
    """The results of a comparison.

    Attributes:
        path: The folder.
        plan: The seeds, and which runs make up each arm.
        window: The last rounds or tasks, over which a score is averaged.
        arms: A result for each arm in each setting.
        by_client: Whether the score is the clients' mean on their own examples, because some arm is personalised.
    """

    path: Path
    plan: Plan = field(repr=False)
    window: Window = field(repr=False)
    arms: list[ArmResult] = field(repr=False)
    by_client: bool = field(repr=False)

    @property
    def score(self) -> Metric:
        """The metric by which the arms are tuned and judged, which `eval.by` chooses."""
        return self.arms[0].score

    @property
    def measures(self) -> Mapping[str, Metric]:
        """By name, the metrics that an arm can be asked for."""
        return self.arms[0].measures

    @property
    def runs(self) -> list[RunRecord]:
        """The completed runs of all the arms."""
        return [run for arm in self.arms for run in arm.runs]

    @property
    def is_timed(self) -> bool:
        """Whether the arms have a simulated time to a target."""
        return any(arm.has_clock and arm.target is not None for arm in self.arms)

    def groups(self) -> dict[str, list[ArmResult]]:
        """The arms of each setting, by the setting's label."""
        groups: dict[str, list[ArmResult]] = {}
        for arm in self.arms:
            groups.setdefault(arm.row.group, []).append(arm)
        return groups

    @property
    def sweep(self) -> Sweep | None:
        """The grid of the settings, if there are three or more. Two settings are shown one after the other."""
        return find_sweep(groups) if len(groups := self.groups()) > 2 else None

    def along(self, sweep: Sweep) -> dict[str, list[list[ArmResult]]]:
        """For each row of `sweep`, each arm's results in the order of the values."""
        groups = self.groups()
        return {
            others: list(map(list, zip(*(groups[label] for label in labels), strict=True)))
            for others, labels in sweep.rows.items()
        }

    def frame(self) -> Any:
        """A pandas frame with a row for each arm, setting and seed, and a column for each measure."""
        require("pandas", "frame()")
        import pandas

        frame = pandas.DataFrame(self.seed_records())
        frame.attrs["labels"] = {name: self.measures[name].label for name in frame if name in self.measures}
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
        return warnings_of(self)


def read_results(path: str | os.PathLike[str]) -> ComparisonResults:
    """Read the comparison folder at `path`, finished or not, and compute each arm's results from its runs."""
    folder = Path(path).expanduser()
    plan = read_plan(folder)
    outcomes = Outcomes(folder, plan)
    arms = []
    for row in plan.rows:
        tuning = among_trained(plan, choose(plan, row, outcomes), outcomes)
        reported = [outcomes[name] for name in tuning.chosen.reported] if tuning.chosen else []
        arms.append(ArmResult(row, tuning, reported))
    runs = [run for arm in arms for run in arm.runs]
    trained = runs or [outcome.run for arm in arms for outcome in arm.tuning.outcomes if outcome.run]
    unscored = METRICS.get(plan.score, Metric(plan.score, plan.score, plan.score))
    score = main_score(trained[0].config) if trained else unscored
    by_client = plan.by_client or any(run.config.is_personalised for run in runs)
    averaged = f"ema_client_{plan.score}" if by_client else f"ema_{plan.score}"
    for arm in arms:
        arm.score = score
        arm.judged_runs = [as_judged(run, by_client=by_client) for run in arm.runs]
        arm.by_moving_average = any(averaged in line for run in arm.runs for line in run.metrics)
    window = Window.common_to([run for arm in arms for run in arm.judged_runs])
    comparison = ComparisonResults(folder, plan, window, arms, by_client)
    for group in comparison.groups().values():
        baseline = next((arm for arm in group if arm.row.baseline), group[0])
        target = default_target(baseline.judged_runs, score, window) if plan.target is None else plan.target
        for arm in group:
            arm.baseline, arm.target = None if arm is baseline else baseline, None if window.tasks else target
            arm.values = _values(arm, comparison)
        if any(arm.has_other_rounds for arm in group):
            for arm in group:
                arm.values.pop(ROUNDS, None)
    known = _known_measures(arms, runs)
    for arm in arms:
        arm.measures = known
    comparable = [arm for arm in arms if not arm.has_other_work]
    for name in dict.fromkeys(name for arm in arms for name in arm.values if name != TIME):
        _add_differences(comparable, known[name])
    _add_speedups(arms)
    return comparison


def _values(arm: ArmResult, comparison: ComparisonResults) -> dict[str, list[float | None]]:
    measured = {}
    for run, judged in zip(arm.runs, arm.judged_runs, strict=True):
        measured[run.path] = measures(judged, comparison.window, arm.target)
        if comparison.by_client and not run.config.is_personalised:
            measured[run.path][f"global_{arm.score.name}"] = comparison.window.last(as_judged(run, by_client=False))
    seeds = [measured.get(outcome.path, {}) for outcome in arm.outcomes]
    names = dict.fromkeys(name for figures in seeds for name, value in figures.items() if value is not None)
    return {name: [figures.get(name) for figures in seeds] for name in names}


def _known_measures(arms: list[ArmResult], runs: Sequence[RunRecord]) -> dict[str, Metric]:
    """The metrics that a comparison sums up, but for the scores of other tasks."""
    table, score = all_metrics(runs), arms[0].score
    foreign = set(_USUAL_SCORES) - {one.name for one in all_scores(runs)}
    known = {name: metric for name, metric in table.items() if (metric.summary and name not in foreign) or name == TIME}
    for name in (name for arm in arms for name in arm.values if name not in known):
        if name.startswith((MOVED_IN, ON_UNSEEN)):
            like = table["units_moved"] if name.startswith(MOVED_IN) else score
            known[name] = replace(like, name=name, label=name.partition(".")[2])
        else:
            known[name] = table.get(name) or replace(score, name=name, label="Global model")
    return known


def _comparisons(pairs: list[tuple[ArmResult, ArmResult]]) -> int:
    """Arms that share their runs are one comparison, or none if they share the baseline's."""
    return max(1, len({(arm.folders, baseline.folders) for arm, baseline in pairs if arm.folders != baseline.folders}))


def _add_differences(arms: list[ArmResult], measure: Metric) -> None:
    """Give each arm its difference in `measure`, corrected for how many there are over all the settings."""
    name = measure.name

    def is_whole(arm: ArmResult) -> bool:
        return None not in arm.values.get(name, [None])

    pairs = [(arm, arm.baseline) for arm in arms if arm.baseline and is_whole(arm) and is_whole(arm.baseline)]
    count = _comparisons(pairs)
    for arm, baseline in pairs:
        step = _step(measure, [*arm.runs, *baseline.runs])
        if found := paired_difference(arm.values[name], baseline.values[name], comparisons=count, step=step):
            arm.differences[name] = found


def _step(measure: Metric, runs: list[RunRecord]) -> float | None:
    """The least by which `measure` can change, where that is known."""
    if measure.format == LABEL_UNITS:
        return 0.0
    examples = min(run.summary.get("test_examples", 0) for run in runs)
    return 1 / examples if measure.name == "accuracy" and examples else None


def _add_speedups(arms: list[ArmResult]) -> None:
    def is_timed(arm: ArmResult) -> bool:
        return arm.target is not None and None not in arm.values.get("clock", [None])

    def timed(arm: ArmResult) -> list[Timed]:
        ends = arm.values["clock"]
        return [(time, end or 0) for time, end in zip(arm.values.get(TIME, [None] * len(ends)), ends, strict=True)]

    def scorings(arm: ArmResult) -> int:
        """The fewest scorings that a seed needed. Its time moves in steps of about one over that."""
        return min(
            sum(clock[number] <= (time or end) for number in by_round(run, arm.score.path))
            for run, (time, end) in zip(arm.judged_runs, timed(arm), strict=True)
            for clock in [by_round(run, "clock")]
        )

    pairs = [(arm, arm.baseline) for arm in arms if arm.baseline and is_timed(arm) and is_timed(arm.baseline)]
    count = _comparisons(pairs)
    for arm, baseline in pairs:
        step = 1 / max(1, min(scorings(arm), scorings(baseline)))
        arm.speedup = paired_speedup(timed(arm), timed(baseline), comparisons=count, step=step)
