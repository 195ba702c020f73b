"""How each cell ended, as its folder records it."""

from dataclasses import dataclass
from pathlib import Path

from fedalign.comparison.folder import CELLS_FOLDER
from fedalign.comparison.plan import Plan, signature
from fedalign.runs.record import SUMMARY_FILE, Run, load_run, read_json


@dataclass(frozen=True)
class Outcome:
    """`status` is "completed", "diverged", "failed" or "unfinished". Only a completed cell has a `run`."""

    path: Path
    status: str
    run: Run | None = None
    error: str = ""
    data_fingerprint: str | None = None

    @property
    def rejected_replies(self) -> int:
        return sum(len(line.get("rejected") or []) for line in self.run.metrics) if self.run else 0


class Outcomes:
    """Reads each cell once. A cell that failed in an earlier attempt, and not in the plan's, is unfinished."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._cells, self._failures, self._signatures = folder / CELLS_FOLDER, plan.failures, plan.signatures
        self._known: dict[str, Outcome] = {}

    def __getitem__(self, name: str) -> Outcome:
        if name not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def _read(self, name: str) -> Outcome:
        path = self._cells / name
        summary = read_json(path / SUMMARY_FILE) if (path / SUMMARY_FILE).is_file() else {}
        if (status := summary.get("status")) in ("completed", "diverged"):
            run = load_run(path)
            if name in self._signatures and signature(run.config) != self._signatures[name]:
                error = f"{CELLS_FOLDER}/{name} holds a run with other settings than planned, such as more rounds"
                return Outcome(path, "failed", error=error)
            completed = run if status == "completed" else None
            return Outcome(path, status, completed, summary.get("error") or "", summary.get("data_fingerprint"))
        if name in self._failures:
            return Outcome(path, "failed", error=self._failures[name])
        return Outcome(path, "unfinished")
