"""Turn a config, its arms and the grids into rows and the distinct cells that they need."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedalign.comparison.plan import Candidate, Plan, Row, cell_name
from fedalign.config import Config, ConfigSource, load_config
from fedalign.config.base import squash
from fedalign.config.identity import signature
from fedalign.config.ignored import ignored_settings
from fedalign.config.keys import canonical_key, flatten
from fedalign.config.loading import parse_assignment
from fedalign.errors import InputError
from fedalign.report.series import keeps_local
from fedalign.report.text import describe, flat_settings, show
from fedalign.runs.metrics import main_score

Grid = dict[str, list[Any]]
GridSource = Mapping[str, Any] | Iterable[str]

MAX_CELLS = 10_000
# Tuning seeds start this far past the first reported seed, so that adding seeds later never makes them meet.
MAX_SEEDS = 1_000
VALIDATION_SHARE = 0.1
# These change no training result, and tuning does not read them.
_UNMEASURED = {"barrier.every": 0, "diagnostics.every": 0, "stream.earlier_tasks": 0}


@dataclass(frozen=True)
class _Arm:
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
) -> tuple[Plan, dict[str, Config]]:
    """The plan, and each cell's config by name.

    `overridden` are the keys that the user changed with --set to make `config`, and `source` is what they changed.
    """
    _check_request(vary, tune, seeds, tune_seeds)
    base = config.model_copy(update={"arm": []})
    notes: list[str] = []
    arms = _config_arms(config, vary, notes)
    if arms:
        groups = vary
    else:
        arms, groups = _grid_arms(base, vary, baseline)
    arms = _add_tuning(arms, tune, notes)
    for key in sorted(overridden):
        if key in groups or all(key in arm.settings or key in arm.tune for arm in arms):
            raise InputError(f"--set {key} would change nothing, because every arm sets, varies or tunes {key} itself")
    for arm in arms:
        notes += [f"{arm.label} keeps its own {key}, whatever --set says." for key in arm.settings if key in overridden]
        notes += [f"{arm.label} is tuned on {key}, whatever --set says." for key in arm.tune if key in overridden]
    count = _grid_size(groups) * sum(_grid_size(arm.tune) * (seeds + (tune_seeds if arm.tune else 0)) for arm in arms)
    _check_size(count)
    baseline_arm = _find_baseline(arms, baseline)
    plan = Plan(
        name=name,
        seeds=[config.seed + index for index in range(seeds)],
        tune_seeds=[config.seed + MAX_SEEDS + index for index in range(tune_seeds)],
        tune_rounds=tune_rounds,
        target=target,
        rows=[],
        notes=notes,
    )
    cells: dict[str, Config] = {}
    rows: dict[tuple[str, str], Row] = {}
    variants = [(point, arm, _configs(base, arm, point)) for point in _points(groups) for arm in arms]
    for point in _points(groups):
        _check_comparable([one for at, _, configs in variants if at == point for one in configs], variants[0][2][0])
    if any(one.privacy.hides_clients for *_, configs in variants for one in configs):
        raise InputError(
            "a comparison trains on the same clients many times, so no run's ε would cover its tables, and secret "
            "noise cannot be paired by seed; on public data, set privacy.public_data = true"
        )
    plan.by_client = any(keeps_local(one) for *_, configs in variants for one in configs)
    if plan.by_client:
        variants = [(point, arm, list(map(_scored_by_client, configs))) for point, arm, configs in variants]
    plan.score = main_score(variants[0][2][0]).name
    _check_target(target, variants[0][2][0])
    sources = {(one.data.name, one.data.root) for *_, configs in variants for one in configs}
    name_of = partial(cell_name, by_root=len(sources) > len(dict(sources)))
    for point, arm, configs in variants:
        group = describe(_as_resolved(point, configs[0]))
        candidates = _candidates(configs, arm.tune, plan, cells, name_of)
        rows[group, arm.label] = Row(group=group, arm=arm.label, baseline=arm is baseline_arm, candidates=candidates)
    plan.rows = list(rows.values())
    if tune_rounds is not None and not any(one.tuning for row in plan.rows for one in row.candidates):
        raise InputError("--tune-rounds would change nothing, because no arm is tuned; give --tune")
    changed = overridden.union(groups, *(arm.settings | arm.tune for arm in arms))
    ignored = ignored_settings([one for *_, configs in variants for one in configs], source or base, changed)
    plan.notes += [f"{text}." for text in ignored] + _same_arms(plan.rows)
    plan.signatures = {name: signature(cell) for name, cell in cells.items()}
    return plan, cells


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


def _configs(base: Config, arm: _Arm, point: dict[str, Any]) -> list[Config]:
    try:
        return [load_config(base, arm.settings | point | values) for values in _points(arm.tune)]
    except InputError as error:
        raise InputError(f"{', '.join(filter(None, (arm.label, describe(point))))}: {error}") from None


def _scored_by_client(config: Config) -> Config:
    """A run that keeps layers local is scored by client already."""
    return config if keeps_local(config) else load_config(config, {"eval.clients": True})


def _check_request(vary: Grid, tune: Grid, seeds: int, tune_seeds: int) -> None:
    for option, count in (("--seeds", seeds), ("--tune-seeds", tune_seeds)):
        if not 1 <= count <= MAX_SEEDS:
            raise InputError(f"{option} must be between 1 and {MAX_SEEDS:,}, not {count}")
    if both := vary.keys() & tune.keys():
        raise InputError(f"{min(both)} is in both --vary and --tune; choose one")
    _check_size(_grid_size(vary) * seeds)


def _check_comparable(group: list[Config], first: Config) -> None:
    """Refuse a `group` whose arms would have another score than the `first` config, or scores in different units."""
    if any(config.data.task != first.data.task for config in group):
        raise InputError("data.task differs between runs, and an accuracy cannot be set against an error")
    if first.data.is_regression and len({config.data.label_column for config in group}) > 1:
        raise InputError("data.label_column differs between arms, whose errors would be in different units")


def _check_target(target: float | None, config: Config) -> None:
    if target is None:
        return
    if config.data.is_regression and not 0 < target < math.inf:
        raise InputError(f"--target is an RMSE above 0, in the label's units, not {target}")
    if not config.data.is_regression and not 0 < target <= 1:
        raise InputError(f"--target is an accuracy above 0 and at most 1, as in 0.55, not {target}")


def _check_size(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"arms × candidates × seeds come to {count:,} cells or more, and the limit is {MAX_CELLS:,}")


def _config_arms(config: Config, vary: Grid, notes: list[str]) -> list[_Arm]:
    arms: dict[str, _Arm] = {}
    for table in config.arm:
        where = f"arm {table.label!r}"
        arm = _Arm(table.label, flatten(table.set), read_grid(table.tune, where))
        for key in arm.settings:
            _check_key(key, where)
            if key in arm.tune:
                raise InputError(f"{where} both sets and tunes {key}")
        if arm.label in arms:
            raise InputError(f"two arms have the label {arm.label!r}")
        arms[arm.label] = arm
    if clash := [key for arm in arms.values() for key in vary if key in arm.settings or key in arm.tune]:
        notes.append(f"The config's arms are not used, because they set {clash[0]} and --vary changes it.")
        return []
    return list(arms.values())


def _grid_arms(base: Config, vary: Grid, baseline: str | None) -> tuple[list[_Arm], Grid]:
    """Make arms of one varied key's values. The other keys are returned, and give the groups."""
    if not vary:
        return [_Arm(base.strategy.name, {}, {})], {}
    choices = []
    for key in sorted(vary, key=lambda key: key != "strategy.name"):
        others = {other: values for other, values in vary.items() if other != key}
        first = {other: values[0] for other, values in others.items()}
        labels = {
            describe(_as_resolved({key: value}, load_config(base, first | {key: value}))): value for value in vary[key]
        }
        choices.append(([_Arm(label, {key: value}, {}) for label, value in labels.items()], others))
    if baseline is None:
        return choices[0]
    named = _find_baseline([arm for arms, _ in choices for arm in arms], baseline)
    return next(choice for choice in choices if named in choice[0])


def _add_tuning(arms: list[_Arm], tune: Grid, notes: list[str]) -> list[_Arm]:
    """`tune` replaces an arm's own grid for a key. An arm that sets the key keeps it, so its label stays true."""
    for key in tune:
        fixed = [arm.label for arm in arms if key in arm.settings]
        if len(fixed) == len(arms):
            raise InputError(f"--tune {key} would change nothing, because every arm sets {key} itself")
        notes += [f"{label} sets {key} itself, so it is not tuned on that key." for label in fixed]
    return [
        _Arm(arm.label, arm.settings, arm.tune | {key: tune[key] for key in tune if key not in arm.settings})
        for arm in arms
    ]


def _matching(arms: list[_Arm], word: str) -> list[_Arm]:
    """The arms that `word` names: by label, else by label in any spelling, else by their only VALUE or KEY=VALUE."""
    named, _, value = word.rpartition("=")

    def sets_value(arm: _Arm) -> bool:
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


def _find_baseline(arms: list[_Arm], baseline: str | None) -> _Arm:
    if baseline is None:
        return arms[0]
    found = _matching(arms, baseline)
    if len(found) != 1:
        labels = ", ".join(repr(arm.label) for arm in found or arms)
        raise InputError(f"--baseline {baseline!r} names {'several arms' if found else 'no arm'}; choose from {labels}")
    return found[0]


def _as_resolved(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """The values as the config spells them, so that `FedAvg` and `fedavg` get one label."""
    resolved = flat_settings(config)
    return {key: resolved.get(key, value) for key, value in settings.items()}


def _candidates(
    configs: list[Config], tune: Grid, plan: Plan, cells: dict[str, Config], name_of: Callable[[Config], str]
) -> list[Candidate]:
    def add(config: Config, seeds: list[int]) -> list[str]:
        seeded = [config.model_copy(update={"seed": seed}) for seed in seeds]
        names = [name_of(cell) for cell in seeded]
        for name, cell in zip(names, seeded, strict=True):
            cells.setdefault(name, cell)
        return names

    distinct: dict[str, tuple[Config, dict[str, Any]]] = {}
    for config, values in zip(configs, _points(tune), strict=True):
        distinct.setdefault(name_of(config), (config, _as_resolved(values, config)))
    # A key that this arm's method ignores has only one value left.
    tuned = [key for key in tune if len({show(values[key]) for _, values in distinct.values()}) > 1]
    if "rounds" in tuned and plan.tune_rounds is not None:
        raise InputError("rounds cannot be tuned under --tune-rounds, which gives every candidate the same length")
    return [
        Candidate(
            values={key: values[key] for key in tuned},
            tuning=add(_for_tuning(config, plan.tune_rounds), plan.tune_seeds) if len(distinct) > 1 else [],
            reported=add(config, plan.seeds),
        )
        for config, values in distinct.values()
    ]


def _for_tuning(config: Config, rounds: int | None) -> Config:
    # Where tasks are judged on their training set, a validation split would say nothing.
    held_out = config.data.validation or (0 if config.scores_training_set else VALIDATION_SHARE)
    changes = _UNMEASURED | {"data.validation": held_out}
    if rounds is None:
        return load_config(config, changes)
    if config.privacy.epsilon is not None:
        raise InputError("--tune-rounds would tune under less noise than privacy.epsilon needs for the whole run")
    if not 1 <= rounds <= config.rounds:
        raise InputError(f"--tune-rounds must be between 1 and the run's {config.rounds:,} rounds, not {rounds}")
    if rounds <= config.client.warmup_rounds:
        raise InputError(f"--tune-rounds {rounds} would end within client.warmup_rounds, before the full learning rate")
    return load_config(config, changes | {"rounds": rounds})


def read_grid(source: GridSource, option: str) -> Grid:
    """Read a grid from "KEY=A,B" strings, or from a mapping of keys to lists. Errors name the `option`."""
    if isinstance(source, Mapping):
        entries = [
            (key, list(values) if isinstance(values, list | tuple | range) else [values])
            for key, values in flatten(source).items()
        ]
    else:
        entries = [_parse_grid(text, option) for text in ([source] if isinstance(source, str) else source)]
    grid: Grid = {}
    for key, values in entries:
        _check_key(key, option)
        if key in grid:
            raise InputError(f"{option} names {key} twice; list all of its values once, as in {key}=A,B")
        if not values:
            raise InputError(f"{option} gives {key} no values")
        grid[key] = values
    return grid


def _check_key(key: str, option: str) -> None:
    if key == "seed":
        raise InputError(f"{option} cannot change seed, because arms are paired by seed; use --seeds")
    if key == "arm":
        raise InputError(f"{option} cannot change the arms themselves")


def _grid_size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination. An empty grid has one point, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _parse_grid(text: str, option: str) -> tuple[str, list[Any]]:
    key, equals, values = text.partition("=")
    if not equals:
        raise InputError(f"{option} expects KEY=A,B, as in client.lr=0.01,0.03, not {text!r}")
    return canonical_key(key), [parse_assignment(f"{key}={item}")[1] for item in _split_values(values) if item.strip()]


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "\"'" and (depth or not items[-1].strip()):
            quote = character
        elif character == "," and not depth:
            items.append("")
            continue
        else:
            depth += (character in "[{") - (character in "]}")
        items[-1] += character
    return items
