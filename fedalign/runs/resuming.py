"""Choose a run's folder, and decide whether it may be started or carried on."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedalign.config import Config, ConfigSource, Overrides
from fedalign.config.identity import digest, effective_settings, settings_changes
from fedalign.errors import InputError
from fedalign.runs.migrations.settings import check_noise_was_secret, recorded_kernels
from fedalign.runs.moved import load_moved, run_named_by
from fedalign.runs.record import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    MODEL_FILE,
    SUMMARY_FILE,
    check_format,
    is_complete,
    read_json,
    saved_config,
)

if TYPE_CHECKING:
    from fedalign.runs.experiment import Experiment

LOCK_FILE = ".lock"


def place_run(
    source: ConfigSource, overrides: Overrides, out: str | os.PathLike[str] | None, *, resume: bool
) -> tuple[Config, Path]:
    """The config and the folder of a run. The arguments are those of `fedalign.run`.

    With `resume`, a `source` that is a run's folder is carried on there, with any inputs that moved along with it.
    """
    config = load_moved(source, overrides)
    if out is not None:
        return config, Path(out).expanduser()
    own = run_named_by(source) if resume else None
    return config, own or default_folder(config, resume=resume)


def default_folder(config: Config, *, resume: bool) -> Path:
    """A folder under runs/ named for the settings: an unused one, or with `resume` the newest that holds this run."""
    settings = {key: value for key, value in effective_settings(config).items() if key != "rounds"}
    names = (config.data.name, config.model.name, config.strategy.name)
    kind = "-".join(re.sub(r"[^\w-]", "_", name) for name in names)
    stem = f"{kind}-{digest(settings)[:6]}"
    taken, path = [], Path("runs", stem)
    while holds_files(path):
        taken.append(path)
        path = Path("runs", f"{stem}-{len(taken) + 1}")
    if not resume:
        return path
    return taken[-1] if taken else _find_renamed(config, kind) or path


def holds_files(path: Path) -> bool:
    """Whether `path` is a folder with files in it, other than those of a run that was killed as it began."""
    return path.is_dir() and any(file.name != LOCK_FILE and not is_partial(file) for file in path.iterdir())


def has_rounds(folder: Path) -> bool:
    """Whether the run in `folder` has saved the result of any round."""
    return (folder / CHECKPOINT_FILE).exists() or (folder / MODEL_FILE).exists()


def is_partial(file: Path) -> bool:
    """Whether `file` is the scratch file of a write that did not finish."""
    return file.name.startswith(".") and file.name.endswith(".partial")


def check_folder(path: Path, config: Config, *, resume: bool) -> None:
    """Refuse `path` unless it is free or, with `resume`, holds a run with the settings of `config`."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; the run needs a folder")
    if not holds_files(path):
        return
    if not (path / CONFIG_FILE).is_file():
        raise InputError(f"{path} already holds files that are not a run's; choose another folder")
    if not resume:
        raise InputError(f"{path} already holds a run; add --resume to carry it on, or choose another folder")
    summary = read_json(path / SUMMARY_FILE) if (path / SUMMARY_FILE).exists() else {}
    if summary:
        check_format(summary.get("format"), path)
    elif any(file.name not in (CONFIG_FILE, LOCK_FILE) and not is_partial(file) for file in path.iterdir()):
        raise InputError(f"{path} is not a run folder: it has no {SUMMARY_FILE}")
    if config.privacy.hides_clients:
        check_noise_was_secret(path)
    if changes := settings_changes(saved_config(path), config):
        raise InputError(f"cannot resume {path}: {changes}. Set it back, or start a new run with another --out")


def settle_kernels(folder: Path, experiment: "Experiment", *, resume: bool) -> None:
    """Choose the kernels of the run in `folder`, for its messages to name. A resumed run keeps those it began with."""
    # Imported late: PyTorch takes seconds, and a bad request is refused at once.
    from fedalign.training.cpu import kernels_for

    config, settled = experiment.config, None
    if resume and has_rounds(folder) and (folder / SUMMARY_FILE).is_file():
        summary = read_json(folder / SUMMARY_FILE)
        # A finished run trains nothing, so it needs no compiler.
        settled = "pytorch" if is_complete(folder, summary, config.rounds) else recorded_kernels(summary)
    experiment.entries["kernels"] = kernels_for(config, experiment.seeded_model, experiment.data.input_shape, settled)


def _find_renamed(config: Config, kind: str) -> Path | None:
    """The newest run of `config` under another name, as it has after one of its inputs has moved."""
    # Imported late: PyTorch takes seconds, and a bad request is refused at once.
    from fedalign.runs.identity import Fingerprints, find_changes

    fingerprints, files = Fingerprints(), Path("runs").glob(f"{kind}-*/{CONFIG_FILE}")
    for file in sorted(files, key=lambda file: (file.stat().st_mtime, file), reverse=True):
        with suppress(InputError):
            if run_named_by(file) and not find_changes(file.parent, config, fingerprints):
                return file.parent
    return None
