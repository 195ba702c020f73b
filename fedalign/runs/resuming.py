"""Choose a run's folder, and decide whether it may be started or carried on."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedalign.config import Config, ConfigSource, Overrides, load_config
from fedalign.config.identity import all_settings, digest, effective_settings
from fedalign.config.loading import PATH_KEYS, find_config
from fedalign.errors import InputError
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, check_format, read_json

LOCK_FILE = ".lock"


def place_run(
    source: ConfigSource, overrides: Overrides, out: str | os.PathLike[str] | None, *, resume: bool
) -> tuple[Config, Path]:
    """The config and the folder of a run. The arguments are those of `fedalign.run`.

    With `resume`, a `source` that is a run's folder is carried on there, with any inputs that moved along with it.
    """
    config, folder = load_moved(source, overrides), None if out is None else Path(out).expanduser()
    own = _run_folder(source) if resume else None
    if own and (folder is None or folder.resolve() == own.resolve()):
        saved = load_config(source)
        if folder is None and (changes := _changes(saved, config)):
            warnings.warn(f"{own} is not carried on, since {changes}; this is a run of its own", stacklevel=1)
        else:
            folder = folder or own
    folder = folder or default_folder(config, resume=resume)
    return config, folder


def load_moved(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """`load_config`. If `source` is a run's folder, inputs that moved along with it are taken from where they are."""
    config = load_config(source, overrides)
    if (own := _run_folder(source)) is None:
        return config
    before, now = all_settings(load_config(source)), all_settings(config)
    kept = [key for key in PATH_KEYS if key in before and before[key] == now.get(key)]
    return load_config(config, {key: moved_with(own, before[key]) for key in kept})


def moved_with(folder: Path, path: str) -> str:
    """Where the input at `path` now is, if it went along when a folder above the run's `folder` was moved or renamed.

    That is the longest end of `path` that exists beside the run or further up; failing that, `path` itself.
    """
    parts = Path(path).parts
    ends = [Path(*parts[start:]) for start in range(1, len(parts))]
    places = (str(above / end) for end in ends for above in folder.resolve().parents[:-1])
    return path if os.path.exists(path) else next(filter(os.path.exists, places), path)  # noqa: PTH110  (never raises)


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
    return taken[-1] if taken else _named_otherwise(config, kind) or path


def portable_settings(config: Config) -> dict[str, Any]:
    """`effective_settings` without the places of the inputs, which are known by their content."""
    settings = effective_settings(config)
    return {key: value for key, value in settings.items() if key not in PATH_KEYS} | {
        "model.init": "model.init" in settings
    }


def holds_files(path: Path) -> bool:
    """False also for a folder whose run was killed before it wrote its first file."""
    return path.is_dir() and any(file.name != LOCK_FILE and not is_partial(file) for file in path.iterdir())


def is_partial(file: Path) -> bool:
    return file.name.startswith(".") and file.name.endswith(".partial")


def check_folder(path: Path, config: Config, *, resume: bool, fingerprint: str | None = None) -> None:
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
    if changes := _changes(load_config(path / CONFIG_FILE), config):
        raise InputError(f"cannot resume {path}: {changes}")
    if fingerprint and summary.get("data_fingerprint", fingerprint) != fingerprint:
        raise InputError(f"cannot resume {path}: the data or the split file has changed since the run began")


def _changes(old: Config, new: Config) -> str:
    """What keeps `new` from carrying on a run of `old`, as text; empty if nothing does. More rounds extend it."""
    before, after = portable_settings(old), portable_settings(new)
    free = {"rounds"} if new.rounds >= old.rounds else set()
    changed = [key for key in sorted((before.keys() | after.keys()) - free) if before.get(key) != after.get(key)]
    was, now = all_settings(old), all_settings(new)
    shown = [key for key in changed if was.get(key) != now.get(key)] or ["strategy.name"] * bool(changed)
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in shown)


def _run_folder(source: ConfigSource) -> Path | None:
    """The run that `source` names, by its folder or by its config file."""
    file = find_config(source) if isinstance(source, str | os.PathLike) else None
    return file.parent if file and file.name == CONFIG_FILE and file.with_name(SUMMARY_FILE).is_file() else None


def _named_otherwise(config: Config, kind: str) -> Path | None:
    """The newest run of `config` whose name came from an input's earlier place, or from a setting that does nothing."""
    # Imported late: PyTorch takes seconds, and a bad request is refused at once.
    from fedalign.runs.inputs import Fingerprints

    fingerprints, files = Fingerprints(), Path("runs").glob(f"{kind}-*/{CONFIG_FILE}")
    for file in sorted(files, key=lambda file: (file.stat().st_mtime, file), reverse=True):
        with suppress(InputError):
            saved = load_config(file)
            if not _changes(saved, config) and fingerprints.match(file.parent, saved, config):
                return file.parent
    return None
