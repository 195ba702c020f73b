"""Check a run's model files against the digests that its summary records."""

import hashlib
import json
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedalign.errors import InputError
from fedalign.runs.record import CHECKPOINT_FILE, MODEL_FILE, RunRecord


def file_digest(path: Path) -> str | None:
    """A digest of the file at `path`, or None if it cannot be read. The layout of a JSON file does not count."""
    try:
        if path.suffix == ".json":
            return hashlib.sha256(json.dumps(json.loads(path.read_bytes())).encode()).hexdigest()[:16]
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, ValueError):
        return None


def damaged_files(folder: Path, summary: Mapping[str, Any]) -> list[str]:
    """The names of the model files in `folder` that are missing, or are not as its `summary` records them."""
    digests = summary.get("model_digests", {})
    damaged = [name for name, digest in digests.items() if file_digest(folder / name) != digest]
    if MODEL_FILE not in damaged and not (folder / MODEL_FILE).is_file():
        damaged.append(MODEL_FILE)
    return damaged


def check_model_files(run: RunRecord) -> None:
    """Refuse a `run` whose model is missing or damaged. If the run is unfinished, say which round's model it holds."""
    if "own_app" in run.summary:
        raise InputError(
            f"{run.path} is a BarrierReport's, so fedalign cannot build its model; load {MODEL_FILE} into your own"
        )
    status, resume = run.summary.get("status"), f"`fedalign run {shlex.quote(str(run.path))} --resume`"
    if status != "completed" and not run.model_path.is_file():
        raise InputError(f"{run.path} is {status}, and has no {MODEL_FILE}; finish it with {resume}")
    if damaged := damaged_files(run.path, run.summary):
        file = run.path / damaged[0]
        problem = "is damaged: it is not the file that the run wrote" if file.exists() else "is missing"
        remedy = f"{resume} writes it again" if (run.path / CHECKPOINT_FILE).is_file() else "The checkpoint is gone too"
        raise InputError(f"{file} {problem}. {remedy}")
    if status != "completed":
        saved_at = f"round {run.summary['model_round']}" if "model_round" in run.summary else "its last checkpoint"
        warnings.warn(f"{run.path} is {status}, so this is the model of {saved_at}", stacklevel=1)
