"""Write a run's model as a folder that the model's own library loads."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from fedalign.errors import InputError
from fedalign.fusion.model_file import model_metadata
from fedalign.models.saving import save_model
from fedalign.runs.trained import Trained


def check_free(out: Path) -> None:
    """Refuse a place that holds anything."""
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists, and is never overwritten; choose another --out")


def export(trained: Trained, out: Path, *, merge: bool) -> str:
    """Write the model of `trained`, which is used up, and say what it is. `out` appears only once it is checked."""
    if trained.config.stream.name == "permuted":
        raise InputError(
            "the run trained on a permuted stream, so its model cannot read inputs as they are; "
            "its weights are in its model.safetensors"
        )
    out, settings, description = out.resolve(), trained.config.model, trained.description
    metadata = model_metadata(trained.config, description)
    try:
        with _scratch_for(out) as scratch:
            written = save_model(trained.model, settings, description, scratch, out, metadata, merge=merge)
            check_free(out)
            scratch.replace(out)
    except Timeout:
        raise InputError(f"another export is writing {out}; choose another --out") from None
    except Exception as error:
        # The tokenizers library reports a failed write as a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
            raise
        raise InputError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from error
    return written


@contextmanager
def _scratch_for(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`. The lock shows that whatever it held was left by an export that was killed."""
    home = out.with_name(f".{out.name}.export")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock", timeout=0):
        scratch = home / "model.partial"
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(home, ignore_errors=True)
