"""Decide which of the cells that a folder already holds a comparison may reuse, and which are outdated.

They are found by their settings and the content of their inputs. Their names may differ from the plan's, since a name
can come from an input's earlier path.
"""

import itertools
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
from fedalign.report.text import counted, show
from fedalign.runs.inputs import Fingerprints, has_same_init
from fedalign.runs.migrations.faults import training_faults
from fedalign.runs.plugins import changed_plugins, plugin_digests
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, read_json
from fedalign.runs.resuming import portable_settings

OUTDATED_FOLDER = "outdated"


def adopt_cells(folder: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> dict[str, Config]:
    """Give each of `cells` that `folder` holds under another name that name, in `plan` and in the result."""
    held = {path.name: path for path in sorted((folder / CELLS_FOLDER).glob("*")) if re.match(CELL_NAME, path.name)}
    missing, names = [name for name in cells if name not in held], {}
    unclaimed: dict[str, list[tuple[Path, Config]]] = defaultdict(list)
    for path in (path for name, path in held.items() if missing and name not in cells):
        with suppress(InputError):
            saved = load_config(path / CONFIG_FILE)
            alike = unclaimed[_identity(saved)]
            alike.insert(0 if _has_ended(path) else len(alike), (path, saved))
    for name in missing if unclaimed else []:
        alike = unclaimed[_identity(cells[name])]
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


def find_outdated(folder: Path, cells: Mapping[str, Config], fingerprints: Fingerprints) -> tuple[set[str], list[str]]:
    """Those of `cells` in `folder` whose code or first weights have changed since they began, and notes that say so."""
    outdated: dict[str, str] = {}
    unknown: set[str] = set()
    for name, config in cells.items():
        file = folder / CELLS_FOLDER / name / SUMMARY_FILE
        if file.is_file() and (now := plugin_digests(config)):
            summary = read_json(file)
            edits = [edit["modules"] for edit in summary.get("code_changes", [])]
            if "plugins" not in summary:
                unknown |= now.keys()
            elif changed := changed_plugins(summary["plugins"], now) or ", ".join(edits):
                outdated[name] = f"The code of {changed}"
            elif not fingerprints.has_same_model(summary, config):
                outdated[name] = f"The model that {show(config.model.name)} makes"
        if faults := training_faults(file.parent, config):
            outdated[name] = f"fedalign, under which {faults[0]},"
        if file.is_file() and config.model.init:
            saved = load_config(file.with_name(CONFIG_FILE))
            if not has_same_init(file.parent, saved, config, fingerprints.init(config)):
                outdated[name] = f"model.init, {config.model.init},"
    notes = [
        f"{changed} has changed, so {counted(list(outdated.values()).count(changed), 'run')} had to be "
        f"trained again. The earlier results are in {OUTDATED_FOLDER}/."
        for changed in sorted(set(outdated.values()))
    ]
    if unknown:
        notes.append(
            f"Some runs have no record of their code, so an edit to {', '.join(sorted(unknown))} is not noticed."
        )
    return set(outdated), notes


def set_aside(folder: Path, name: str) -> None:
    """Move the cell so named out of the comparison in `folder`, and keep it."""
    (folder / OUTDATED_FOLDER).mkdir(exist_ok=True)
    places = (folder / OUTDATED_FOLDER / f"{name}-{number}" for number in itertools.count(1))
    (folder / CELLS_FOLDER / name).rename(next(place for place in places if not place.exists()))


def _identity(config: Config) -> str:
    return digest(portable_settings(config) | fault_settings(config))


def _has_ended(path: Path) -> bool:
    file = path / SUMMARY_FILE
    return file.is_file() and read_json(file).get("status") in ("completed", "diverged")
