"""Find a plan's cells in a folder by their settings and the content of their inputs, whatever they are called.

A cell's name may come from where an input once lay, or from a setting that an earlier release took to matter.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from fedalign.comparison.folder import CELLS_FOLDER
from fedalign.comparison.plan import CELL_NAME, Plan, fault_settings, signature
from fedalign.config import Config, load_config
from fedalign.config.identity import digest
from fedalign.errors import InputError
from fedalign.runs.inputs import Fingerprints
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, read_json
from fedalign.runs.resuming import portable_settings


def adopt_cells(folder: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> dict[str, Config]:
    """Give each of `cells` that `folder` holds under another name that name, in `plan` and in the result."""
    held = {path.name: path for path in sorted((folder / CELLS_FOLDER).glob("*")) if re.match(CELL_NAME, path.name)}
    missing, names = [name for name in cells if name not in held], {}
    spare: dict[str, list[tuple[Path, Config]]] = defaultdict(list)
    for path in (path for name, path in held.items() if missing and name not in cells):
        with suppress(InputError):
            saved = load_config(path / CONFIG_FILE)
            alike = spare[_identity(saved)]
            alike.insert(0 if _has_ended(path) else len(alike), (path, saved))
    for name in missing if spare else []:
        alike = spare[_identity(cells[name])]
        if found := next((one for one in alike if fingerprints.match(*one, cells[name])), None):
            alike.remove(found)
            names[name] = found[0].name
    for candidate in (candidate for row in plan.rows for candidate in row.candidates):
        candidate.tuning = [names.get(name, name) for name in candidate.tuning]
        candidate.reported = [names.get(name, name) for name in candidate.reported]
    plan.signatures = {names.get(name, name): value for name, value in plan.signatures.items()}
    return {names.get(name, name): config for name, config in cells.items()}


def accept_saved_configs(folder: Path, plan: Plan, cells: Mapping[str, Config], outdated: Collection[str]) -> None:
    """Have `plan` expect the config that an ended cell in `folder` has saved, if it means the same as in `cells`.

    The other cells, and those that are `outdated`, will save the planned one.
    """
    for name, config in cells.items():
        path = folder / CELLS_FOLDER / name
        if name not in outdated and _has_ended(path):
            saved = load_config(path / CONFIG_FILE)
            if _identity(saved) == _identity(config):
                plan.signatures[name] = signature(saved)


def _identity(config: Config) -> str:
    return digest(portable_settings(config) | fault_settings(config))


def _has_ended(path: Path) -> bool:
    file = path / SUMMARY_FILE
    return file.is_file() and read_json(file).get("status") in ("completed", "diverged")
