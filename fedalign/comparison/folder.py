"""A comparison's folder: comparison.json, and a run folder under cells/ for each distinct config."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedalign.comparison.plan import Plan
from fedalign.errors import InputError
from fedalign.files import write_text
from fedalign.runs.record import check_format, read_json

PLAN_FILE = "comparison.json"
CELLS_FOLDER = "cells"
_LOCK_FILE = ".comparison.lock"
_ROLL_PREFIX = ".nodes-"
# The workers of a killed comparison hold its lock for a moment longer.
_LOCK_SECONDS = 2


def is_comparison(folder: Path) -> bool:
    return (folder / PLAN_FILE).is_file()


def read_plan(folder: Path) -> Plan:
    path = folder / PLAN_FILE
    if not is_comparison(folder):
        raise InputError(f"{folder} is not a comparison's folder: it has no {PLAN_FILE}")
    content = read_json(path)
    if "format" in content:
        check_format(content["format"], path)
    try:
        return Plan.model_validate(content)
    except ValidationError:
        raise InputError(f"{path} is damaged, or was not written by fedalign compare") from None


def write_plan(folder: Path, plan: Plan) -> None:
    write_text(folder / PLAN_FILE, plan.model_dump_json(indent=1) + "\n")


def check_usable(folder: Path) -> None:
    """Only a missing folder, an empty one or an earlier comparison's may be written."""
    if is_comparison(folder):
        read_plan(folder)
    elif folder.is_dir():
        # A comparison killed at its very start leaves only these.
        if any(not entry.name.startswith((_LOCK_FILE, _ROLL_PREFIX, f".{PLAN_FILE}.")) for entry in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a comparison's; choose another folder with --out")
    elif blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"{blocker} is a file; --out needs a folder")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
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
