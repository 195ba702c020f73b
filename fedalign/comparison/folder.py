"""A comparison's folder: comparison.json, and a run folder under cells/ for each distinct config."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedalign.comparison.plan import Plan
from fedalign.config.identity import signature
from fedalign.errors import InputError
from fedalign.runs.migrations.comparisons import migrated_signatures, without_secrets
from fedalign.runs.migrations.metrics import beside_new_metrics
from fedalign.runs.record import FORMAT, SUMMARY_FILE, check_format, read_json
from fedalign.simulation.result import Run, load_run
from fedalign.util.files import write_text

PLAN_FILE = "comparison.json"
TABLE_FILE = "table.csv"
CELLS_FOLDER = "cells"
_LOCK_FILE = ".comparison.lock"
NODES_PREFIX = ".nodes-"
# The workers of a killed comparison hold its lock for a moment longer.
_LOCK_SECONDS = 2


def is_comparison(folder: Path) -> bool:
    return (folder / PLAN_FILE).is_file()


def comparison_named_by(source: object) -> Path | None:
    """The comparison's folder that `source` names, by its path or by that of its plan."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name == PLAN_FILE else path
    return folder if is_comparison(folder) else None


def read_plan(folder: Path) -> Plan:
    path = folder / PLAN_FILE
    if not is_comparison(folder):
        raise InputError(f"{folder} is not a comparison's folder: it has no {PLAN_FILE}")
    content = read_json(path)
    if "format" in content:
        check_format(content["format"], path)
    try:
        plan = Plan.model_validate(content if content.get("format") == FORMAT else without_secrets(content))
    except ValidationError:
        plan = None
    if not (plan and plan.rows and plan.seeds and all(row.candidates for row in plan.rows)):
        raise InputError(f"{path} is damaged, or was not written by fedalign compare")
    if plan.format != FORMAT:
        plan.signatures = migrated_signatures(plan.signatures, folder / CELLS_FOLDER, signature)
    return plan


def write_plan(folder: Path, plan: Plan) -> None:
    write_text(folder / PLAN_FILE, plan.model_dump_json(indent=1) + "\n")


def check_usable(folder: Path) -> None:
    """Refuse `folder` unless it is missing, empty or a comparison's."""
    if is_comparison(folder):
        read_plan(folder)
    elif folder.is_dir():
        # A comparison killed at its very start leaves only these.
        if any(not entry.name.startswith((_LOCK_FILE, NODES_PREFIX, f".{PLAN_FILE}.")) for entry in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a comparison's; choose another folder with --out")
    elif blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"{blocker} is a file; --out needs a folder")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make `folder`, and lock it against other comparisons."""
    check_usable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise InputError(f"{folder} is in use by another comparison; wait for it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def stored_status(cell: Path) -> str | None:
    """The status in the summary of the run in the folder `cell`, if it has begun."""
    return read_json(cell / SUMMARY_FILE).get("status") if (cell / SUMMARY_FILE).is_file() else None


@dataclass(frozen=True)
class CellOutcome:
    """How a cell ended: `status` is "completed", "diverged", "failed" or "unfinished". Only the first has a `run`."""

    path: Path
    status: str
    run: Run | None = None
    error: str = ""

    @property
    def rejected_replies(self) -> int:
        return sum(len(line.get("rejected") or []) for line in self.run.metrics) if self.run else 0


class Outcomes:
    """Each cell's `Outcome` by name, read once. A cell whose failure is not in the plan counts as unfinished."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._cells, self._failures, self._signatures = folder / CELLS_FOLDER, plan.failures, plan.signatures
        self._has_new_cells = plan.format == FORMAT
        self._known: dict[str, CellOutcome] = {}

    def __getitem__(self, name: str) -> CellOutcome:
        if name not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def _read(self, name: str) -> CellOutcome:
        path = self._cells / name
        summary = read_json(path / SUMMARY_FILE) if (path / SUMMARY_FILE).is_file() else {}
        # A run that a user's on_round cut short is carried on.
        if (status := summary.get("status")) in ("completed", "diverged") and summary.get("stopped_by") != "on_round":
            run = load_run(path)
            if name in self._signatures and signature(run.config) != self._signatures[name]:
                error = f"{CELLS_FOLDER}/{name} holds a run with other settings than planned, such as more rounds"
                return CellOutcome(path, "failed", error=error)
            if self._has_new_cells:
                run = replace(run, metrics=beside_new_metrics(run.metrics, path))
            completed = run if status == "completed" else None
            return CellOutcome(path, status, completed, summary.get("error") or "")
        if name in self._failures:
            return CellOutcome(path, "failed", error=self._failures[name])
        return CellOutcome(path, "unfinished")
