"""The figures that sum up a run, and the one that runs are judged by."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from fedalign.report.series import by_round, by_task, bytes_sent, finished_tasks, latest, lookup
from fedalign.runs.record import Run

LAST_ROUNDS = 5
LAST_TASKS = 10

# Each from the last round that measured it.
_LATEST = {
    "fusion_loss_barrier": "barrier.fusion.loss",
    "fusion_accuracy_barrier": "barrier.fusion.accuracy",
    "client_accuracy": "barrier.clients.accuracy",
    "client_distance": "barrier.clients.distance",
    "global_loss_barrier": "barrier.to_global.loss",
    "pair_loss_barrier": "barrier.pairs.loss",
    "pair_accuracy_barrier": "barrier.pairs.accuracy",
    "pair_midpoint_loss_gap": "barrier.pairs.midpoint_loss_gap",
    "pair_end_accuracy": "barrier.pairs.end_accuracy",
    "pair_midpoint_accuracy": "barrier.pairs.midpoint_accuracy",
    "aligned_loss_barrier": "barrier.aligned.loss",
    "aligned_accuracy_barrier": "barrier.aligned.accuracy",
    "aligned_midpoint_accuracy": "barrier.aligned.midpoint_accuracy",
    "aligned_sweeps": "barrier.aligned.sweeps",
    "dead_share": "diagnostics.dead",
    "dormant_share": "diagnostics.dormant",
    "feature_rank": "diagnostics.feature_rank",
    "curvature_rank": "diagnostics.curvature_rank",
    "fisher_rank": "diagnostics.fisher_rank",
}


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


def measure(run: Run, window: Window, target: float | None) -> dict[str, float | None]:
    """None marks a figure that was not measured, or a target that was not reached."""
    figures = {"accuracy": window.last(run)}
    if window.tasks:
        first, last = window.first(run), figures["accuracy"]
        resets = by_round(run, "units_reset")
        figures |= {
            "first_tasks_accuracy": first,
            "accuracy_change": None if first is None or last is None else last - first,
            "earlier_tasks_accuracy": window.last(run, "earlier_accuracy"),
            "online_accuracy": _online(run, window.length),
            "units_reset": sum(resets.values()) if resets else None,
        }
    else:
        accuracy = by_round(run, "accuracy")
        reached = (number for number, value in accuracy.items() if target is not None and value >= target)
        figures |= {"best_accuracy": max(accuracy.values(), default=None), "rounds_to_target": next(reached, None)}
    figures |= {name: latest(run, path) for name, path in _LATEST.items()}
    return figures | {"bytes_sent": bytes_sent(run), "seconds": lookup(run.summary, "seconds")}


def _online(run: Run, tasks: int) -> float | None:
    values = list(by_task(run, "online_accuracy", "mean").values())[: finished_tasks(run)][-tasks:]
    return fmean(values) if values else None
