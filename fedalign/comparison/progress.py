"""Tell the user, on standard error, how far a comparison has come."""

from collections.abc import Sequence

from fedalign.comparison.cells import Job
from fedalign.comparison.folder import Outcome
from fedalign.comparison.plan import Plan
from fedalign.report.text import describe, duration, printable
from fedalign.runs.record import METRICS_FILE
from fedalign.util.progress import Bar


class Progress(Bar):
    """A line for each finished run and, in a terminal, a bar that moves with the rounds."""

    def __init__(self, plan: Plan, *, shown: bool) -> None:
        super().__init__("", None, shown=shown)
        self._done = self._total = 0
        self._has_shown_traceback = False
        self._labels: dict[str, str] = {}
        for row in plan.rows:
            for candidate in row.candidates:
                label = ", ".join(filter(None, (row.label, describe(candidate.values))))
                for seed, name in zip(plan.seeds, candidate.reported, strict=True):
                    self._labels.setdefault(name, f"{label}, seed {seed}")
                for seed, name in zip(plan.tune_seeds, candidate.tuning, strict=False):
                    self._labels.setdefault(name, f"tuning {label}, seed {seed}")

    def say(self, text: str) -> None:
        super().say(printable(text))

    def show_traceback(self, error: str) -> None:
        """Print the first one of a comparison. A fault in the user's code usually fails many runs alike."""
        if "\nTraceback" in error and not self._has_shown_traceback:
            self._has_shown_traceback = True
            for line in error.splitlines():
                self.say(line)

    def expect(self, remaining: int) -> None:
        self._total = self._done + remaining

    def finished(self, name: str, outcome: Outcome) -> None:
        self._done += 1
        ending = f"done in {duration(outcome.run.summary.get('seconds'))}" if outcome.run else outcome.status
        self.say(f"[{self._done}/{self._total}] {self._labels[name]}: {ending}")

    def refresh(self, running: Sequence[Job]) -> None:
        if self.is_live:
            self.update(self._done + sum(map(_share_done, running)), total=self._total)


def _share_done(job: Job) -> float:
    try:
        return (job.path / METRICS_FILE).read_bytes().count(b"\n") / job.config.rounds
    except OSError:
        return 0.0
