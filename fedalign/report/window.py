"""The span at the end of a run by which it is judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from fedalign.report.series import by_round, by_task, finished_tasks
from fedalign.runs.record import Run

LAST_ROUNDS = 5
LAST_TASKS = 10


@dataclass(frozen=True)
class Window:
    """The last rounds, or the last tasks' ends, over which accuracy is averaged."""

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

    def last(self, run: Run, path: str = "accuracy") -> float | None:
        end = finished_tasks(run) if self.tasks else (run.metrics[-1]["round"] if run.metrics else 0)
        return self._mean(run, path, end)

    def first(self, run: Run, path: str = "accuracy") -> float | None:
        return self._mean(run, path, self.length)

    def _mean(self, run: Run, path: str, end: int) -> float | None:
        values = by_task(run, path) if self.tasks else by_round(run, path)
        steps = range(end - self.length + 1, end + 1)
        return fmean(values[step] for step in steps) if all(step in values for step in steps) else None
