"""Cells that were trained with another version of the user's code, or of their `model.init`."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from fedalign.comparison.folder import CELLS_FOLDER
from fedalign.config import Config, load_config
from fedalign.plugins import changed_plugins, plugin_digests
from fedalign.report.text import counted
from fedalign.runs.inputs import Fingerprints, has_same_init
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, read_json

OUTDATED_FOLDER = "outdated"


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
