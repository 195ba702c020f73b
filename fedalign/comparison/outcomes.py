"""How each cell ended, as its folder records it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedalign.comparison.folder import CELLS_FOLDER
from fedalign.runs.record import SUMMARY_FILE, Run, load_run, read_json


@dataclass(frozen=True)
class Outcome:
    """`status` is "completed", "diverged", "failed" or "unfinished". Only a completed cell has a `run`."""

    path: Path
    status: str
    run: Run | None = None
    error: str = ""


class Outcomes:
    """Reads each cell once. A cell that failed in an earlier attempt, and is not in `failures`, is unfinished."""

    def __init__(self, folder: Path, failures: Mapping[str, str]) -> None:
        self._cells, self._failures = folder / CELLS_FOLDER, failures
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
        if summary.get("status") == "completed":
            return Outcome(path, "completed", load_run(path))
        if summary.get("status") == "diverged":
            return Outcome(path, "diverged", error=summary.get("error") or "")
        if name in self._failures:
            return Outcome(path, "failed", error=self._failures[name])
        return Outcome(path, "unfinished")
