"""Tell the user, on standard error, how far a comparison has come."""

from collections.abc import Sequence
from typing import Self

import rich.console
import rich.progress

from fedalign.comparison.outcomes import Outcome
from fedalign.comparison.plan import Plan
from fedalign.comparison.pool import Job
from fedalign.report.text import describe, duration, printable
from fedalign.runs.record import METRICS_FILE


class Progress:
    """A line for each finished run and, in a terminal, a bar that moves with the rounds."""

    def __init__(self, plan: Plan, *, shown: bool) -> None:
        self._console = rich.console.Console(stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False)
        # No refreshing thread: this process forks.
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=600,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=None)
        self._done = self._total = 0
        self._labels: dict[str, str] = {}
        for row in plan.rows:
            for candidate in row.candidates:
                label = ", ".join(filter(None, (row.label, describe(candidate.values))))
                for seed, name in zip(plan.seeds, candidate.reported, strict=True):
                    self._labels.setdefault(name, f"{label}, seed {seed}")
                for seed, name in zip(plan.tune_seeds, candidate.tuning, strict=False):
                    self._labels.setdefault(name, f"tuning {label}, seed {seed}")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def expect(self, remaining: int) -> None:
        self._total = self._done + remaining

    def finished(self, name: str, outcome: Outcome) -> None:
        self._done += 1
        ending = f"done in {duration(outcome.run.summary.get('seconds'))}" if outcome.run else outcome.status
        self.say(f"[{self._done}/{self._total}] {self._labels[name]}: {ending}")

    def refresh(self, running: Sequence[Job]) -> None:
        if not self._bar.disable:
            completed = self._done + sum(map(_share_done, running))
            self._bar.update(self._task, completed=completed, total=self._total, refresh=True)


def _share_done(job: Job) -> float:
    try:
        return (job.path / METRICS_FILE).read_bytes().count(b"\n") / job.config.rounds
    except OSError:
        return 0.0
