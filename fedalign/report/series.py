"""Read values out of a run's metrics, any of which may be missing or null."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from fedalign.report.text import printable
from fedalign.runs.metrics import METRICS, Metric, main_score
from fedalign.runs.metrics import lookup as lookup
from fedalign.runs.record import Run

PerTask = Literal["end", "mean", "sum"]
LAST_ROUNDS = 5
LAST_TASKS = 10


def main_scores(runs: Sequence[Run]) -> list[Metric]:
    """The distinct metrics by which `runs` are judged. Only an overlay can have more than one."""
    return list(dict.fromkeys(main_score(run.config) for run in runs))


def judged_path(run: Run, path: str = "") -> str:
    """`path`, by default that of the main score; or its moving average's, by which a run that has one is compared."""
    path = path or main_score(run.config).path
    return f"ema_{path}" if any(f"ema_{path}" in row for row in run.metrics) else path


def has_moving_average(run: Run) -> bool:
    return judged_path(run).startswith("ema_")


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


def final(run: Run, path: str) -> float | None:
    """The value in the run's last round."""
    return lookup(run.metrics[-1], path) if run.metrics else None


def guarantee(run: Run) -> str:
    """As "ε = 2 at δ = 1e-05", after the last round of `run`. Empty without privacy."""
    spent = final(run, "epsilon")
    return "" if spent is None else f"ε = {METRICS['epsilon'].format.text(spent)} at δ = {run.config.privacy.delta:g}"


def best(run: Run, metric: Metric, path: str = "") -> float | None:
    """The best value of `metric` in any round, read at its own path or at `path`."""
    return max(by_round(run, path or metric.path).values(), key=lambda value: metric.sign * value, default=None)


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


@dataclass(frozen=True)
class Window:
    """The last rounds, or the last tasks' ends, over which a score is averaged.

    Without a `path`, its methods read the run's main score.
    """

    length: int
    tasks: bool

    @classmethod
    def common_to(cls, runs: Sequence[Run]) -> "Window":
        """The longest that all of `runs` allow, so that they are judged alike."""
        if tasks := min(map(finished_tasks, runs), default=0):
            # At most half, so that the first and the last tasks are different ones.
            return cls(max(1, min(LAST_TASKS, tasks // 2)), tasks=True)
        rounds = cls(LAST_ROUNDS, tasks=False)
        return rounds if runs and all(rounds.last(run) is not None for run in runs) else cls(1, tasks=False)

    def name(self, side: str = "last") -> str:
        unit = "task" if self.tasks else "round"
        return f"{side} {unit}" if self.length == 1 else f"{side} {self.length} {unit}s"

    def last(self, run: Run, path: str = "") -> float | None:
        end = finished_tasks(run) if self.tasks else (run.metrics[-1]["round"] if run.metrics else 0)
        return self._mean(run, path, end)

    def first(self, run: Run, path: str = "") -> float | None:
        return self._mean(run, path, self.length)

    def _mean(self, run: Run, path: str, end: int) -> float | None:
        path = path or main_score(run.config).path
        values = by_task(run, path) if self.tasks else by_round(run, path)
        steps = range(end - self.length + 1, end + 1)
        return fmean(values[step] for step in steps) if all(step in values for step in steps) else None
