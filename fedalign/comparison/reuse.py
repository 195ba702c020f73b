"""Choose a comparison's folder, and decide which of the cells that it already holds can be reused.

A cell is found by its settings and the content of its inputs, so its name may differ from the planned one.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedalign.comparison.folder import CELLS_FOLDER, TABLE_FILE, Outcomes, check_usable, is_comparison, read_plan
from fedalign.comparison.plan import CELL_NAME, Plan
from fedalign.config import Config, load_config
from fedalign.config.identity import signature
from fedalign.errors import InputError
from fedalign.report.text import counted
from fedalign.runs.identity import Change, Fingerprints, find_changes, find_flaws
from fedalign.runs.record import SUMMARY_FILE, read_json, saved_config

OUTDATED_FOLDER = "outdated"


@dataclass(frozen=True)
class Placement:
    """A comparison as it would run in `folder`.

    Attributes:
        plan: The plan, with the names that the cells have in `folder`.
        cells: Each cell's config, by that name.
        changes: For each cell that `folder` holds but that cannot be reused, the reason.
        rescored: The runs in `folder` that the plan repeats only to score them by client.
    """

    folder: Path
    plan: Plan
    cells: dict[str, Config]
    changes: dict[str, Change]
    rescored: set[str]

    def notes(self) -> list[str]:
        """A sentence for each reason why some cells must be trained again."""
        return [
            f"{counted(count, 'run')} had to be trained again, since {reason}. "
            f"The earlier results are in {OUTDATED_FOLDER}/."
            for reason, count in sorted(Counter(map(_reason, self.changes.values())).items())
        ]


def place_in(folder: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> Placement:
    """Place a comparison in the `folder` that the user named. Refused if it would replace another's tables."""
    check_usable(folder)
    placement = _place(folder, plan, cells, fingerprints)
    if name := _on_other_data(placement):
        cell = folder / CELLS_FOLDER / name
        raise InputError(f"{cell} was trained on other data, or another split, than now; choose another --out")
    if (folder / TABLE_FILE).exists() and (missing := _missing_result(placement)):
        raise InputError(
            f"{folder} holds a different comparison, whose tables would be replaced: this one lacks {missing}. "
            "Choose another --out, or keep all of its arms, candidates and seeds"
        )
    return placement


def place_by_default(first: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> Placement:
    """Carry on the comparison in `first`, or in a numbered folder beside it. A different one gets a new folder."""
    pattern = re.compile(rf"{re.escape(first.name)}(-\d+)?")
    earlier = [path for path in sorted(first.parent.glob("*")) if pattern.fullmatch(path.name) and is_comparison(path)]
    placements = [_place(folder, plan, cells, fingerprints) for folder in earlier]
    if same := [one for one in placements if not _on_other_data(one) and not _missing_result(one)]:
        return max(same, key=lambda one: sum(_has_ended(one.folder / CELLS_FOLDER / name) for name in one.cells))
    numbered = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    new = next(folder for folder in itertools.chain([first], numbered) if not is_comparison(folder))
    return place_in(new, plan, cells, fingerprints)


def set_aside(folder: Path, name: str) -> None:
    """Move the cell `name` out of the comparison in `folder`, and keep it."""
    (folder / OUTDATED_FOLDER).mkdir(exist_ok=True)
    places = (folder / OUTDATED_FOLDER / f"{name}-{number}" for number in itertools.count(1))
    (folder / CELLS_FOLDER / name).rename(next(place for place in places if not place.exists()))


def _place(folder: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> Placement:
    names = _names_in(folder, cells, fingerprints)
    renamed = {names[name]: config for name, config in cells.items()}
    changes = {}
    for name, config in renamed.items():
        path = folder / CELLS_FOLDER / name
        if found := find_flaws(path, config) or find_changes(path, config, fingerprints):
            changes[name] = found[0]
    by_client = {name: config for name, config in cells.items() if plan.by_client and config.eval.clients}
    unscored = {name: load_config(config, {"eval.clients": False}) for name, config in by_client.items()}
    rescored = set(_names_in(folder, unscored, fingerprints).values()) if unscored else set()
    return Placement(folder, plan.renamed(names), renamed, changes, rescored)


def _names_in(folder: Path, cells: Mapping[str, Config], fingerprints: Fingerprints) -> dict[str, str]:
    """For each of `cells`, the name of the run in `folder` that stands for it, or else a name that no run has."""
    held = {}
    for path in sorted((folder / CELLS_FOLDER).glob("*")):
        if re.match(CELL_NAME, path.name):
            # A cell that was killed at its very start has no config yet.
            with suppress(InputError):
                held[path.name] = signature(saved_config(path))
    names = {name: name for name, config in cells.items() if held.get(name) == signature(config)}
    unclaimed = defaultdict(list)
    for name in sorted(held.keys() - names.keys()):
        unclaimed[held[name]].append(folder / CELLS_FOLDER / name)
    for name, config in cells.items():
        if name in names:
            continue
        alike = unclaimed[signature(config)]
        changes = {path: find_changes(path, config, fingerprints) for path in alike}
        if fitting := [path for path in alike if not any(map(_is_other_input, changes[path]))]:
            best = min(fitting, key=lambda path: (bool(changes[path]), not _has_ended(path)))
            alike.remove(best)
            names[name] = best.name
        else:
            names[name] = next(free for zeros in itertools.count() if (free := "0" * zeros + name) not in held)
    return names


def _is_other_input(change: Change) -> bool:
    return change.is_certain and change.kind in ("data", "weights")


def _on_other_data(placement: Placement) -> str | None:
    """The name of a cell whose data has changed, if there is one."""
    return next((name for name, one in placement.changes.items() if one.kind == "data" and one.is_certain), None)


def _missing_result(placement: Placement) -> str | None:
    """Words for a result of the comparison in the folder that the new plan does not have, if there is one."""
    if not is_comparison(placement.folder):
        return None
    earlier = read_plan(placement.folder)
    outcomes = Outcomes(placement.folder, earlier)
    planned = {name for row in placement.plan.rows for candidate in row.candidates for name in candidate.reported}

    def has_result(name: str) -> bool:
        return outcomes[name].status in ("completed", "diverged")

    # A candidate that was tuned but not chosen has no run to be found by, so its settings are compared.
    signatures = set(placement.plan.signatures.values())
    for row in earlier.rows:
        for candidate in row.candidates:
            label = row.candidate_label(candidate)
            for seed, name in zip(earlier.seeds, candidate.reported, strict=True):
                if name not in planned and name not in placement.rescored and has_result(name):
                    return f"its run of {label}, seed {seed}"
            is_tuned_again = any(name in placement.cells or name in placement.rescored for name in candidate.tuning)
            is_kept = is_tuned_again or earlier.signatures.get(candidate.reported[0]) in signatures
            if not is_kept and any(map(has_result, candidate.tuning)):
                return f"its candidate {label}"
    return None


def _reason(change: Change) -> str:
    return f"the earlier training was faulty ({change})" if change.kind == "training" else str(change)


def _has_ended(path: Path) -> bool:
    file = path / SUMMARY_FILE
    return file.is_file() and read_json(file).get("status") in ("completed", "diverged")
