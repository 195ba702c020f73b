"""Reduce a run to one value for each metric, and work out the target that runs are timed to."""

import math
from collections.abc import Sequence
from statistics import fmean

from fedalign.report.series import Window, best, by_round, by_task, bytes_sent, finished_tasks, last_moved, latest
from fedalign.report.unseen import unseen_scores
from fedalign.runs.metrics import Metric, lookup, main_score, metrics_of
from fedalign.runs.record import RunRecord
from fedalign.util.formats import rounded_up

TIME, ROUNDS = "time_to_target", "rounds_to_target"
MOVED_IN = "units_moved."
"""Followed by a layer's name, this names the measure of the units moved in that layer."""
ON_UNSEEN = "unseen_client."
"""Followed by an unseen client's name, this names the measure of the main score on that client."""
_MOST_UNSEEN = 12


def measures(run: RunRecord, window: Window, target: float | None) -> dict[str, float | None]:
    """The value of each measure for `run`. None marks a metric not measured, or a target not reached."""
    summed = [metric for metric in metrics_of(run.config).values() if metric.summary]
    values = {metric.name: _summed_up(run, metric, window, target) for metric in summed}
    values |= {MOVED_IN + layer: share for layer, share in (last_moved(run).get("by_layer") or {}).items()}
    if len(unseen := unseen_scores(run, main_score(run.config))) <= _MOST_UNSEEN:
        values |= {ON_UNSEEN + name: value for name, value in unseen.items()}
    values[TIME] = by_round(run, "clock").get(int(values[ROUNDS] or -1))
    return values | {"bytes_sent": bytes_sent(run), "seconds": lookup(run.summary, "seconds")}


def default_target(runs: Sequence[RunRecord], score: Metric, window: Window) -> float | None:
    """The worst `score` at which one of `runs` ends, rounded so that all of them reach it."""
    ends = [score.sign * value for run in runs if (value := window.last(run)) is not None]
    if not ends:
        return None
    worst = min(ends)
    return score.sign * (math.floor(100 * worst + 1e-9) / 100 if score.format.is_share else -rounded_up(-worst, 3))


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
        # Beside a round that validation chose, a round that the test set chose would be taken for the result.
        case "best", False if not window.best:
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
