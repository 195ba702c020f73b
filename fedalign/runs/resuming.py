"""Choose a run's folder, and decide whether it may be started or carried on."""

import re
from pathlib import Path

from fedalign.config import Config, load_config
from fedalign.config.identity import all_settings, digest, effective_settings
from fedalign.errors import InputError
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, check_format, read_json

LOCK_FILE = ".lock"


def default_folder(config: Config, *, resume: bool) -> Path:
    """A folder under runs/ named for the settings: an unused one, or with `resume` the newest."""
    settings = {key: value for key, value in effective_settings(config).items() if key != "rounds"}
    words = (re.sub(r"[^\w-]", "_", name) for name in (config.data.name, config.model.name, config.strategy.name))
    stem = "-".join([*words, digest(settings)[:6]])
    taken, path = [], Path("runs", stem)
    while holds_files(path):
        taken.append(path)
        path = Path("runs", f"{stem}-{len(taken) + 1}")
    return taken[-1] if resume and taken else path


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
    _check_same_settings(path, load_config(path / CONFIG_FILE), config)
    if fingerprint and summary.get("data_fingerprint", fingerprint) != fingerprint:
        raise InputError(f"cannot resume {path}: the data or the split file has changed since the run began")


def _check_same_settings(path: Path, old: Config, new: Config) -> None:
    before, after = effective_settings(old), effective_settings(new)
    # The data may move, since its content is checked; and more rounds extend the run.
    free = {"data.root"} | ({"rounds"} if new.rounds >= old.rounds else set())
    changed = [key for key in sorted((before.keys() | after.keys()) - free) if before.get(key) != after.get(key)]
    if changed:
        was, now = all_settings(old), all_settings(new)
        shown = [key for key in changed if was.get(key) != now.get(key)] or ["strategy.name"]
        changes = "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in shown)
        raise InputError(f"cannot resume {path}: {changes}")
