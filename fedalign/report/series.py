"""Figures out of a run's metrics, any of which may be missing or null."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from fedalign.report.text import printable
from fedalign.runs.record import Run

PerTask = Literal["end", "mean", "sum"]


def lookup(record: Any, path: str) -> float | None:
    """The finite number at a dotted path, such as "barrier.pairs.loss"."""
    for name in path.split("."):
        record = record.get(name) if isinstance(record, dict) else None
    return record if isinstance(record, int | float) and math.isfinite(record) else None


def judged_path(run: Run, path: str = "accuracy") -> str:
    """The path by which a comparison judges `run`: its moving average's figure if it has one, and else `path`."""
    return f"ema_{path}" if any(f"ema_{path}" in row for row in run.metrics) else path


def has_moving_average(run: Run) -> bool:
    return judged_path(run) != "accuracy"


def keeps_local(run: Run) -> bool:
    return bool(run.config.strategy.kept_local) and run.config.strategy.name != "centralised"


def by_round(run: Run, path: str) -> dict[int, float]:
    return {row["round"]: value for row in run.metrics if (value := lookup(row, path)) is not None}


def by_task(run: Run, path: str, combine: PerTask = "end") -> dict[int, float]:
    """A value for each task, counted from 1."""
    tasks = defaultdict(list)
    for row in run.metrics:
        value = lookup(row, path)
        if value is not None and "task" in row and (combine != "end" or row.get("task_end")):
            tasks[row["task"] + 1].append(value)
    return {task: sum(values) if combine == "sum" else fmean(values) for task, values in tasks.items()}


def finished_tasks(run: Run) -> int:
    return sum(bool(row.get("task_end")) for row in run.metrics)


def last_row_with(run: Run, key: str) -> dict[str, Any]:
    return next((row for row in reversed(run.metrics) if row.get(key) is not None), {})


def latest(run: Run, path: str) -> float | None:
    """From the last round that measured it. A null there stays null: an earlier round does not stand in."""
    return lookup(last_row_with(run, path.partition(".")[0]), path)


def last_moved(run: Run) -> dict[str, Any]:
    """The `units_moved` of the last barrier of `run`, or nothing."""
    return (last_row_with(run, "barrier").get("barrier") or {}).get("units_moved") or {}


def moved_notes(runs: Sequence[Run]) -> str:
    """A sentence on what units moved leaves out in `runs`, or "" if it counts every unit."""
    notes = dict.fromkeys(note for run in runs for note in last_moved(run).get("notes") or [])
    return f"Not counted in units moved: {printable('; '.join(notes))}." if notes else ""


def bytes_sent(run: Run) -> float | None:
    counts = [*by_round(run, "bytes_down").values(), *by_round(run, "bytes_up").values()]
    return sum(counts) if counts else None
