"""Reduce a run's metrics to the single values that a comparison shows."""

from statistics import fmean

from fedalign.report.series import (
    Window,
    best,
    by_round,
    by_task,
    bytes_sent,
    finished_tasks,
    judged_path,
    last_moved,
    latest,
    lookup,
)
from fedalign.runs.metrics import METRICS, Metric, main_score
from fedalign.runs.record import Run

MOVED_IN = "units_moved."
"""Followed by a layer's name, the measure of the units moved in it."""


def measure(run: Run, window: Window, target: float | None) -> dict[str, float | None]:
    """A value for each metric's name. None marks one that was not measured, or a target that was not reached."""
    values = {name: _summed_up(run, metric, window, target) for name, metric in METRICS.items() if metric.summary}
    values |= {MOVED_IN + layer: share for layer, share in (last_moved(run).get("by_layer") or {}).items()}
    return values | {"bytes_sent": bytes_sent(run), "seconds": lookup(run.summary, "seconds")}


def _summed_up(run: Run, metric: Metric, window: Window, target: float | None) -> float | None:
    if metric.needs and not by_round(run, metric.needs):
        return None
    path = judged_path(run, metric.path)
    match metric.summary, window.tasks:
        case "latest", _:
            return latest(run, path)
        case "mean", _:
            return fmean(values.values()) if (values := by_round(run, path)) else None
        case "last", _:
            return window.last(run, path)
        case "best", False:
            return best(run, metric, path)
        case "target", False if target is not None:
            sign = main_score(run.config).sign
            return next((step for step, value in by_round(run, path).items() if sign * value >= sign * target), None)
        case "first-tasks", True:
            return window.first(run, path)
        case "last-tasks", True:
            return window.last(run, metric.path)
        case "change", True:
            first, last = window.first(run, path), window.last(run, path)
            return None if first is None or last is None else last - first
        case "within-tasks", True:
            means = list(by_task(run, path, "mean").values())[: finished_tasks(run)][-window.length :]
            return fmean(means) if means else None
        case "sum", True:
            return sum(values.values()) if (values := by_round(run, path)) else None
    return None
