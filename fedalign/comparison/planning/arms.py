"""Make a comparison's plan from a config, its arms and the grids."""

from dataclasses import dataclass
from typing import Any

from fedalign.comparison.plan import Plan, Row
from fedalign.comparison.planning.cells import as_resolved, check_size, lay_out, row_config, seed_lists
from fedalign.comparison.planning.grids import Grid, check_key, grid_size, points, read_grid
from fedalign.config import Config, ConfigSource, load_config
from fedalign.config.base import squash
from fedalign.config.ignored import ignored_settings
from fedalign.config.keys import flatten
from fedalign.config.loading import settings_of
from fedalign.errors import InputError
from fedalign.report.text import describe, show


@dataclass(frozen=True)
class Arm:
    """An arm's label, the settings that it changes, and the grid that it is tuned on."""

    label: str
    settings: dict[str, Any]
    tune: Grid


def make_plan(
    config: Config,
    *,
    name: str,
    vary: Grid,
    tune: Grid,
    seeds: int,
    tune_seeds: int,
    baseline: str | None,
    target: float | None,
    overridden: set[str],
    source: ConfigSource | None = None,
    tune_rounds: int | None = None,
    tune_steps: int | None = None,
) -> tuple[Plan, dict[str, Config]]:
    """The plan, and each cell's config by name.

    `overridden` are the keys that the user changed with --set to make `config`, and `source` is what they changed.
    """
    if both := vary.keys() & tune.keys():
        raise InputError(f"{min(both)} is in both --vary and --tune; choose one")
    reported, tuning = seed_lists(config.seed, seeds, tune_seeds)
    check_size(grid_size(vary) * seeds)
    base = config.model_copy(update={"arm": []})
    notes: list[str] = []
    arms = _config_arms(config, vary, notes)
    arms, groups = (arms, vary) if arms else _grid_arms(base, vary, baseline)
    arms = _add_tuning(arms, tune, notes)
    notes += _override_notes(arms, groups, overridden)
    check_size(grid_size(groups) * sum(grid_size(arm.tune) for arm in arms) * seeds)
    baseline_arm = find_baseline(arms, baseline)
    plan = Plan(
        name=name,
        config=settings_of(base),
        seeds=reported,
        tune_seeds=tuning,
        tune_rounds=tune_rounds,
        tune_steps=tune_steps,
        target=target,
        rows=[],
        notes=notes,
    )
    rows = [_row(plan, arm, point, is_baseline=arm is baseline_arm) for point in points(groups) for arm in arms]
    plan.rows = list({(row.group, row.arm): row for row in rows}.values())
    cells = lay_out(plan)
    changed = overridden.union(groups, *(arm.settings | arm.tune for arm in arms))
    configs = [row_config(plan, row, values) for row in plan.rows for values in points(row.grid)]
    plan.notes += [f"{text}." for text in ignored_settings(configs, source or base, changed)] + _same_arms(plan.rows)
    return plan, cells


def _row(plan: Plan, arm: Arm, point: dict[str, Any], *, is_baseline: bool) -> Row:
    """The row of `arm` at a `point` of the groups, with its values as a config spells them, and no candidates yet."""
    row = Row(group=describe(point), arm=arm.label, baseline=is_baseline, settings=arm.settings | point, candidates=[])
    first = points(arm.tune)[0]
    config = row_config(plan, row, first)
    row.grid = {
        key: [as_resolved({key: value}, row_config(plan, row, first | {key: value}))[key] for value in values]
        for key, values in arm.tune.items()
    }
    row.group, row.settings = describe(as_resolved(point, config)), as_resolved(row.settings, config)
    return row


def _override_notes(arms: list[Arm], groups: Grid, overridden: set[str]) -> list[str]:
    """Notes on the arms that --set does not reach. A key that is tuned with no values starts at what --set gives."""
    for key in sorted(overridden):
        if key in groups or all(key in arm.settings or arm.tune.get(key) for arm in arms):
            raise InputError(f"--set {key} would change nothing, because every arm sets, varies or tunes {key} itself")
    notes = []
    for arm in arms:
        notes += [f"{arm.label} keeps its own {key}, whatever --set says." for key in arm.settings if key in overridden]
        given = [key for key, values in arm.tune.items() if values and key in overridden]
        notes += [f"{arm.label} is tuned on {key}, whatever --set says." for key in given]
    return notes


def _same_arms(rows: list[Row]) -> list[str]:
    """A note for each set of arms in one group that have the very same cells."""
    alike: dict[tuple[str, frozenset[str]], list[str]] = {}
    for row in rows:
        cells = frozenset(name for candidate in row.candidates for name in candidate.reported)
        alike.setdefault((row.group, cells), []).append(row.arm)
    return [
        f"{', '.join(arms[:-1])} and {arms[-1]} are the same{group and f' at {group}'}: "
        "they differ in no setting that is used, so they share their runs."
        for (group, _), arms in alike.items()
        if len(arms) > 1
    ]


def _config_arms(config: Config, vary: Grid, notes: list[str]) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for table in config.arm:
        where = f"arm {table.label!r}"
        arm = Arm(table.label, flatten(table.set), read_grid(table.tune, where, is_tuned=True))
        for key in arm.settings:
            check_key(key, where)
            if arm.tune.get(key):
                raise InputError(f"{where} both sets and tunes {key}")
        if arm.label in arms:
            raise InputError(f"two arms have the label {arm.label!r}")
        arms[arm.label] = arm
    if clash := [key for arm in arms.values() for key in vary if key in arm.settings or key in arm.tune]:
        notes.append(f"The config's arms are not used, because they set {clash[0]} and --vary changes it.")
        return []
    return list(arms.values())


def _grid_arms(base: Config, vary: Grid, baseline: str | None) -> tuple[list[Arm], Grid]:
    """Make arms of one varied key's values. The other keys are returned, and give the groups."""
    if not vary:
        return [Arm(base.strategy.name, {}, {})], {}
    choices = []
    for key in sorted(vary, key=lambda key: key != "strategy.name"):
        others = {other: values for other, values in vary.items() if other != key}
        first = {other: values[0] for other, values in others.items()}
        labels = {
            describe(as_resolved({key: value}, load_config(base, first | {key: value}))): value for value in vary[key]
        }
        choices.append(([Arm(label, {key: value}, {}) for label, value in labels.items()], others))
    if baseline is None:
        return choices[0]
    named = find_baseline([arm for arms, _ in choices for arm in arms], baseline)
    return next(choice for choice in choices if named in choice[0])


def _add_tuning(arms: list[Arm], tune: Grid, notes: list[str]) -> list[Arm]:
    """`tune` replaces an arm's own grid for a key. An arm that sets the key keeps it, so its label stays true."""
    for key in tune:
        fixed = [arm.label for arm in arms if key in arm.settings]
        if len(fixed) == len(arms):
            raise InputError(f"--tune {key} would change nothing, because every arm sets {key} itself")
        notes += [f"{label} sets {key} itself, so it is not tuned on that key." for label in fixed]
    return [
        Arm(arm.label, arm.settings, arm.tune | {key: tune[key] for key in tune if key not in arm.settings})
        for arm in arms
    ]


def _matching(arms: list[Arm], word: str) -> list[Arm]:
    """The arms that `word` names: by label, else by label in any spelling, else by their only VALUE or KEY=VALUE."""
    named, _, value = word.rpartition("=")

    def sets_value(arm: Arm) -> bool:
        matches = [
            squash(show(setting)) == squash(value) and squash(named) in squash(key)
            for key, setting in arm.settings.items()
        ]
        return matches == [True]

    return (
        [arm for arm in arms if arm.label == word]
        or [arm for arm in arms if squash(arm.label) == squash(word)]
        or [arm for arm in arms if sets_value(arm)]
    )


def find_baseline(arms: list[Arm], baseline: str | None) -> Arm:
    """The arm that the word `baseline` names, or without it the first."""
    if baseline is None:
        return arms[0]
    found = _matching(arms, baseline)
    if len(found) != 1:
        labels = ", ".join(repr(arm.label) for arm in found or arms)
        raise InputError(f"--baseline {baseline!r} names {'several arms' if found else 'no arm'}; choose from {labels}")
    return found[0]
