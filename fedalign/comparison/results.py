"""A comparison's results, worked out afresh from its plan and its cells."""

import filecmp
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fedalign.comparison.folder import CellOutcome, Outcomes, read_plan
from fedalign.comparison.notes import warnings_of
from fedalign.comparison.plan import Plan, Row, Sweep, find_sweep
from fedalign.comparison.statistics import Difference, Estimate, estimate, paired_difference
from fedalign.comparison.tuning import Tuning, among_trained, choose
from fedalign.report.series import (
    Window,
    as_judged,
    best,
    by_round,
    by_task,
    bytes_sent,
    finished_tasks,
    keeps_local,
    last_moved,
    latest,
)
from fedalign.runs.metrics import LABEL_UNITS, METRICS, Metric, lookup, main_score
from fedalign.runs.record import RunRecord
from fedalign.simulation.result import Run
from fedalign.util.formats import rounded_up
from fedalign.util.imports import require

MOVED_IN = "units_moved."
"""Followed by a layer's name, this names the measure of the units moved in that layer."""


@dataclass
class ArmResult:
    """The results of one arm in one setting of a comparison.

    Attributes:
        row: The arm's name in `row.arm`, and its setting in `row.group`.
        tuning: How each candidate did, and the one that was chosen.
        outcomes: How each seed's run ended.
        values: For each measure's name, a value for each seed. None marks a seed that has no value.
        baseline: The arm that this arm is compared with. None for the baseline itself.
        target: The score to which `rounds_to_target` counts.
        score: The measure that `estimate`, `difference` and `verdict` go by, unless they are given another's name.
    """

    row: Row
    tuning: Tuning
    outcomes: list[CellOutcome]
    values: dict[str, list[float | None]] = field(default_factory=dict)
    baseline: "ArmResult | None" = field(default=None, repr=False)
    target: float | None = None
    score: Metric = METRICS["accuracy"]
    judged_runs: list[RunRecord] = field(default_factory=list, repr=False)
    differences: dict[str, Difference] = field(default_factory=dict, repr=False)
    by_moving_average: bool = False

    @property
    def runs(self) -> list[Run]:
        """The runs of the seeds that completed."""
        return [outcome.run for outcome in self.outcomes if outcome.run]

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

    def estimate(self, name: str = "") -> Estimate | None:
        """The `mean`, `sd` and `count` of the measure `name` over the seeds."""
        return estimate(self.values.get(name or self.score.name, []))

    def difference(self, name: str = "") -> Difference | None:
        """The `mean` difference from the baseline, paired by seed, and its corrected interval from `low` to `high`."""
        return self.differences.get(name or self.score.name)

    def verdict(self, name: str = "") -> str:
        """How the arm compares with its baseline, such as "higher", "lower error" or "no clear difference"."""
        name = name or self.score.name
        if self.problem:
            return self.problem
        if self.baseline is None:
            return "baseline"
        if _folders(self) == _folders(self.baseline):
            return "same runs as baseline"
        if (difference := self.difference(name)) is None:
            return "no claim: baseline incomplete" if self.baseline.problem else "no claim: not measured"
        if self.values[name] == self.baseline.values[name] and all(map(_same_model, self.runs, self.baseline.runs)):
            return "identical to baseline"
        if len(self.outcomes) == 1:
            return "no claim: one seed"
        if not difference.is_clear:
            return "no clear difference"
        direction = "higher" if difference.mean > 0 else "lower"
        # A bare "higher" would be read as better.
        return f"{direction} error" if _is_error(name) else direction


def _folders(arm: ArmResult) -> tuple[Path, ...]:
    return tuple(run.path for run in arm.runs)


def _is_error(name: str) -> bool:
    return name in METRICS and METRICS[name].format == LABEL_UNITS


def _same_model(first: Run, second: Run) -> bool:
    files = first.model_path, second.model_path
    return all(file.exists() for file in files) and filecmp.cmp(*files, shallow=False)


@dataclass(frozen=True)
class ComparisonResults:
    """The results of a comparison.

    Attributes:
        path: The folder.
        plan: The seeds, and which runs make up each arm.
        window: The last rounds or tasks, over which a score is averaged.
        arms: A result for each arm in each setting.
        by_client: Whether the score is the clients' mean on their own examples, because some arm keeps layers local.
    """

    path: Path
    plan: Plan = field(repr=False)
    window: Window = field(repr=False)
    arms: list[ArmResult] = field(repr=False)
    by_client: bool = field(repr=False)

    @property
    def score(self) -> Metric:
        """The metric by which the arms are tuned and judged: accuracy, or in regression RMSE."""
        return METRICS[self.plan.score]

    def groups(self) -> dict[str, list[ArmResult]]:
        """The arms of each setting, by the setting's label."""
        groups: dict[str, list[ArmResult]] = {}
        for arm in self.arms:
            groups.setdefault(arm.row.group, []).append(arm)
        return groups

    @property
    def sweep(self) -> Sweep | None:
        """The key and its values, if the settings vary one number."""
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
        arms.append(ArmResult(row, tuning, reported, score=METRICS[plan.score]))
    by_client = plan.by_client or any(keeps_local(run.config) for arm in arms for run in arm.runs)
    averaged = f"ema_client_{plan.score}" if by_client else f"ema_{plan.score}"
    for arm in arms:
        arm.judged_runs = [as_judged(run, by_client=by_client) for run in arm.runs]
        arm.by_moving_average = any(averaged in line for run in arm.runs for line in run.metrics)
    window = Window.common_to([run for arm in arms for run in arm.judged_runs])
    comparison = ComparisonResults(folder, plan, window, arms, by_client)
    for group in comparison.groups().values():
        baseline = next((arm for arm in group if arm.row.baseline), group[0])
        target = None if window.tasks else plan.target or _default_target(baseline, window)
        for arm in group:
            arm.baseline, arm.target = None if arm is baseline else baseline, target
            arm.values = _values(arm, comparison)
    for name in dict.fromkeys(name for arm in arms for name in arm.values):
        _add_differences(arms, name)
    return comparison


def _values(arm: ArmResult, comparison: ComparisonResults) -> dict[str, list[float | None]]:
    measured = {}
    for run, judged in zip(arm.runs, arm.judged_runs, strict=True):
        measured[run.path] = _measures(judged, comparison.window, arm.target)
        if comparison.by_client and not keeps_local(run.config):
            measured[run.path][f"global_{arm.score.name}"] = comparison.window.last(as_judged(run, by_client=False))
    seeds = [measured.get(outcome.path, {}) for outcome in arm.outcomes]
    names = dict.fromkeys(name for figures in seeds for name, value in figures.items() if value is not None)
    return {name: [figures.get(name) for figures in seeds] for name in names}


def _add_differences(arms: list[ArmResult], name: str) -> None:
    """Give each arm its difference in the measure `name`, corrected for how many there are over all the settings."""

    def is_whole(arm: ArmResult) -> bool:
        return None not in arm.values.get(name, [None])

    pairs = [(arm, arm.baseline) for arm in arms if arm.baseline and is_whole(arm) and is_whole(arm.baseline)]
    # Arms that share their runs are one comparison, or none if they share the baseline's.
    count = len({(_folders(arm), _folders(baseline)) for arm, baseline in pairs if _folders(arm) != _folders(baseline)})
    for arm, baseline in pairs:
        step = _step(name, arm.runs + baseline.runs)
        if found := paired_difference(arm.values[name], baseline.values[name], comparisons=max(1, count), step=step):
            arm.differences[name] = found


def _step(name: str, runs: list[Run]) -> float | None:
    """The least by which the measure `name` can change, where that is known."""
    if _is_error(name):
        return 0.0
    examples = min(run.summary.get("test_examples", 0) for run in runs)
    return 1 / examples if name == "accuracy" and examples else None


def _default_target(baseline: ArmResult, window: Window) -> float | None:
    """The worst score at which a seed of the baseline ends, rounded so that every such seed reaches it."""
    scores = [score for run in baseline.judged_runs if (score := window.last(run)) is not None]
    if not scores:
        return None
    if baseline.score.better == "lower":
        return rounded_up(max(scores), 3)
    return math.floor(100 * min(scores) + 1e-9) / 100


def _measures(run: RunRecord, window: Window, target: float | None) -> dict[str, float | None]:
    """Reduce `run` to one value for each metric. None marks a metric not measured, or a target not reached."""
    values = {name: _summed_up(run, metric, window, target) for name, metric in METRICS.items() if metric.summary}
    values |= {MOVED_IN + layer: share for layer, share in (last_moved(run).get("by_layer") or {}).items()}
    return values | {"bytes_sent": bytes_sent(run), "seconds": lookup(run.summary, "seconds")}


def _summed_up(run: RunRecord, metric: Metric, window: Window, target: float | None) -> float | None:
    if metric.needs and not by_round(run, metric.needs):
        return None
    path = metric.path or main_score(run.config).path
    match metric.summary, window.tasks:
        case "latest", _:
            return latest(run, path)
        case "mean", _:
            return fmean(values.values()) if (values := by_round(run, path)) else None
        case ("last", _) | ("last-tasks", True):
            return window.last(run, path)
        case "best", False:
            return best(run, metric)
        case "target", False if target is not None:
            sign = main_score(run.config).sign
            return next((step for step, value in by_round(run, path).items() if sign * value >= sign * target), None)
        case "first-tasks", True:
            return window.first(run, path)
        case "change", True:
            first, last = window.first(run, path), window.last(run, path)
            return None if first is None or last is None else last - first
        case "within-tasks", True:
            means = list(by_task(run, path, "mean").values())[: finished_tasks(run)][-window.length :]
            return fmean(means) if means else None
        case "sum", True:
            return sum(values.values()) if (values := by_round(run, path)) else None
    return None
