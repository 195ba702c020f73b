"""Find a run's inputs after a folder that holds both the run and its inputs was moved or renamed."""

import os
from pathlib import Path

from fedalign.config import Config, ConfigSource, Overrides, load_config
from fedalign.config.identity import all_settings
from fedalign.config.loading import PATH_KEYS, find_config
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE


def load_moved(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """`load_config`. If `source` is a run's folder, inputs that moved along with it are taken from where they are."""
    config = load_config(source, overrides)
    if (own := run_named_by(source)) is None:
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


def run_named_by(source: ConfigSource) -> Path | None:
    """The run that `source` names, by its folder or by its config file."""
    file = find_config(source) if isinstance(source, str | os.PathLike) else None
    return file.parent if file and file.name == CONFIG_FILE and file.with_name(SUMMARY_FILE).is_file() else None
