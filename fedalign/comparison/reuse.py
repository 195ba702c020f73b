"""Choose a comparison's folder, and decide which of the cells that it already holds can be reused.

A cell is found by its settings and the content of its inputs, so its name may differ from the planned one.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedalign.comparison.folder import (
    CELLS_FOLDER,
    TABLE_FILE,
    Outcomes,
    check_usable,
    is_comparison,
    read_plan,
    stored_status,
)
from fedalign.comparison.plan import CELL_NAME, Plan, Row
from fedalign.comparison.planning.cells import unmeasured
from fedalign.config import Config
from fedalign.config.identity import measured_like, signature, training_signature
from fedalign.errors import InputError
from fedalign.report.text import counted
from fedalign.runs.identity import Change, Fingerprints, find_changes, find_flaws
from fedalign.runs.record import saved_config

OUTDATED_FOLDER = "outdated"


class Placement:
    """A comparison as it would run in `folder`.

    Attributes:
        plan: The plan, with the names that the cells have in `folder`.
        cells: Each cell's config, by that name.
        changes: For each cell that `folder` held but that cannot be reused, the reason.
        outdated: Those of these cells that are still in the way.
    """

    def __init__(self, folder: Path, plan: Plan, cells: Mapping[str, Config], fingerprints: Fingerprints) -> None:
        self.folder, self._fingerprints = folder, fingerprints
        self.plan = plan.model_copy(update={"signatures": {}}, deep=True)
        self.cells: dict[str, Config] = {}
        self.changes: dict[str, Change] = {}
        self.outdated: set[str] = set()
        self._names: dict[str, str] = {}
        self._held = _held_configs(folder)
        self._unclaimed: dict[str, list[str]] = defaultdict(list)
        for name, config in self._held.items():
            self._unclaimed[self._key(config)].append(name)
        names = self.add(cells)
        for candidate in (candidate for row in self.plan.rows for candidate in row.candidates):
            candidate.rename(names)

    def add(self, cells: Mapping[str, Config]) -> Mapping[str, str]:
        """Take in more `cells`. Returns, by planned name, the run that stands for each, or a name that no run has."""
        new = {name: (config, self._key(config)) for name, config in cells.items() if name not in self._names}
        # A run that has a cell's planned name must not be taken by another cell first.
        for planned in sorted(new, key=lambda name: name not in self._unclaimed[new[name][1]]):
            config, key = new[planned]
            if name := self._find(planned, config, self._unclaimed[key]):
                self._unclaimed[key].remove(name)
                config, path = self._as_held(config, name), self.folder / CELLS_FOLDER / name
                if found := find_flaws(path, config) or find_changes(path, config, self._fingerprints):
                    self.changes[name] = found[0]
                    self.outdated.add(name)
            else:
                padded = ("0" * zeros + planned for zeros in itertools.count())
                name = next(free for free in padded if free not in self._held and free not in self.cells)
            self._names[planned], self.cells[name], self.plan.signatures[name] = name, config, signature(config)
        return self._names

    def holds(self, config: Config) -> bool:
        """Whether the folder has a run with the settings of `config`, which no cell has taken yet."""
        return bool(self._unclaimed[self._key(config)])

    def set_outdated_aside(self) -> None:
        """Move the cells that must be trained again out of the comparison, and keep them."""
        while self.outdated:
            name = self.outdated.pop()
            (self.folder / OUTDATED_FOLDER).mkdir(exist_ok=True)
            places = (self.folder / OUTDATED_FOLDER / f"{name}-{number}" for number in itertools.count(1))
            (self.folder / CELLS_FOLDER / name).rename(next(place for place in places if not place.exists()))

    def measures_again(self, name: str) -> bool:
        """Whether some cell trains just what the run `name` did, and differs only in what it measures."""
        saved = self._held[name]
        alike = self._by_training.get(training_signature(saved), [])
        return any(self._has_same_inputs(name, measured_like(config, saved)) for config in alike)

    @cached_property
    def _by_training(self) -> dict[str, list[Config]]:
        configs = defaultdict(list)
        for config in self.cells.values():
            configs[training_signature(config)].append(config)
        return configs

    def _key(self, config: Config) -> str:
        """What a run must share with a cell to stand for it. A tuning run may have measured more than it needed to."""
        is_tuning = config.seed in self.plan.tune_seeds
        return signature(unmeasured(config, by_client=self.plan.by_client) if is_tuning else config)

    def _as_held(self, config: Config, name: str) -> Config:
        held = self._held[name]
        return config if signature(held) == signature(config) else measured_like(config, held)

    def _find(self, planned: str, config: Config, alike: list[str]) -> str | None:
        if planned in alike:
            return planned

        def cost(name: str) -> tuple[bool, bool]:
            path = self.folder / CELLS_FOLDER / name
            return bool(find_changes(path, self._as_held(config, name), self._fingerprints)), not _has_ended(path)

        fitting = (name for name in alike if self._has_same_inputs(name, self._as_held(config, name)))
        return min(fitting, key=cost, default=None)

    def _has_same_inputs(self, name: str, config: Config) -> bool:
        changes = find_changes(self.folder / CELLS_FOLDER / name, config, self._fingerprints)
        return not any(change.is_certain and change.kind in ("data", "weights") for change in changes)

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
    placement = Placement(folder, plan, cells, fingerprints)
    if name := _on_other_data(placement):
        cell = folder / CELLS_FOLDER / name
        raise InputError(
            f"{cell} was trained on other data, or another split, than now ({placement.changes[name]}); "
            "choose another --out"
        )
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
    placements = [Placement(folder, plan, cells, fingerprints) for folder in earlier]
    if same := [one for one in placements if not _on_other_data(one) and not _missing_result(one)]:
        return max(same, key=lambda one: sum(_has_ended(one.folder / CELLS_FOLDER / name) for name in one.cells))
    numbered = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    new = next(folder for folder in itertools.chain([first], numbered) if not is_comparison(folder))
    return place_in(new, plan, cells, fingerprints)


def _held_configs(folder: Path) -> dict[str, Config]:
    held = {}
    for path in sorted((folder / CELLS_FOLDER).glob("*")):
        if re.match(CELL_NAME, path.name):
            # A cell that was killed at its very start has no config yet.
            with suppress(InputError):
                held[path.name] = saved_config(path)
    return held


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
    signatures, labels = set(placement.plan.signatures.values()), {row.label for row in placement.plan.rows}

    def is_kept(row: Row, name: str) -> bool:
        return row.label in labels and has_result(name) and placement.measures_again(name)

    for row in earlier.rows:
        for candidate in row.candidates:
            label = row.candidate_label(candidate)
            for seed, name in zip(earlier.seeds, candidate.reported, strict=True):
                # What tuning found, it finds again from the given candidates, which are checked in their turn.
                is_planned = seed in placement.plan.seeds if candidate.was_found else name in planned
                if not is_planned and has_result(name) and not is_kept(row, name):
                    return f"its run of {label}, seed {seed}"
            if candidate.was_found or earlier.signatures.get(candidate.reported[0]) in signatures:
                continue
            is_tuned_again = any(name in placement.cells or is_kept(row, name) for name in candidate.tuning)
            if not is_tuned_again and any(map(has_result, candidate.tuning)):
                return f"its candidate {label}"
    return None


def _reason(change: Change) -> str:
    return f"the earlier training was faulty ({change})" if change.kind == "training" else str(change)


def _has_ended(path: Path) -> bool:
    return stored_status(path) in ("completed", "diverged")
