"""Give each row of a plan its candidates, and each candidate the configs of its tuning and reported runs."""

import math
from collections.abc import Mapping
from typing import Any

from fedalign.comparison.plan import Candidate, Plan, Row, cell_name
from fedalign.comparison.planning.grids import grid_size, points
from fedalign.config import Config, load_config
from fedalign.config.evaluation import CLASS_METRICS, asked_metrics
from fedalign.config.identity import measuring_prefixes, signature, unused_prefixes
from fedalign.config.keys import is_under
from fedalign.errors import InputError
from fedalign.report.text import flat_settings, show
from fedalign.runs.metrics import main_score

MAX_CELLS = 10_000
# Tuning seeds start this far past the first reported seed, so that adding seeds later never makes them meet.
MAX_SEEDS = 1_000
MAX_STEPS = 30
VALIDATION_SHARE = 0.1


def seed_lists(first: int, seeds: int, tune_seeds: int) -> tuple[list[int], list[int]]:
    """So many reported seeds, counting from `first`, and so many tuning seeds."""
    for option, count in (("--seeds", seeds), ("--tune-seeds", tune_seeds)):
        if not 1 <= count <= MAX_SEEDS:
            raise InputError(f"{option} must be between 1 and {MAX_SEEDS:,}, not {count}")
    return list(range(first, first + seeds)), list(range(first + MAX_SEEDS, first + MAX_SEEDS + tune_seeds))


def check_size(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"arms × candidates × seeds come to {count:,} cells or more, and the limit is {MAX_CELLS:,}")


def lay_out(plan: Plan) -> dict[str, Config]:
    """Fill in the score of `plan`, and the candidates that its rows' grids give. Returns each cell's config by name."""
    check_size(sum(grid_size(row.grid) * len(plan.seeds + (plan.tune_seeds if row.grid else [])) for row in plan.rows))
    _share_clocks(plan)
    variants = [[row_config(plan, row, values) for values in points(row.grid)] for row in plan.rows]
    groups: dict[str, list[Config]] = {}
    for row, configs in zip(plan.rows, variants, strict=True):
        groups.setdefault(row.group, []).extend(configs)
    every = [config for configs in variants for config in configs]
    _check_comparable(every, list(groups.values()))
    _check_target(plan.target, every)
    sources = {(config.data.name, config.data.root) for config in every}
    plan.by_root, plan.by_client = len(sources) > len(dict(sources)), any(config.is_personalised for config in every)
    plan.score = main_score(every[0]).name
    cells: dict[str, Config] = {}
    for row, configs in zip(plan.rows, variants, strict=True):
        row.candidates = _given_candidates(plan, row, configs, cells)
    _check_tuning(plan)
    plan.signatures = {name: signature(cell) for name, cell in cells.items()}
    return cells


def row_config(plan: Plan, row: Row, values: Mapping[str, Any]) -> Config:
    """The config of `row`, with these `values` for its tuned keys."""
    try:
        return load_config(plan.config, {**row.settings, **values})
    except InputError as error:
        raise InputError(f"{row.label}: {error}") from None


def make_candidate(
    plan: Plan, config: Config, values: dict[str, Any], cells: dict[str, Config], *, is_tuned: bool = True
) -> Candidate:
    """The candidate that has `config`, and these `values` to show for it. Its cells are added to `cells`."""

    def add(config: Config, seeds: list[int]) -> list[str]:
        seeded = [config.model_copy(update={"seed": seed}) for seed in seeds]
        names = [cell_name(cell, by_root=plan.by_root) for cell in seeded]
        for name, cell in zip(names, seeded, strict=True):
            cells.setdefault(name, cell)
        return names

    # A personalised run is scored by client already.
    if plan.by_client and not config.is_personalised:
        config = load_config(config, {"eval.clients": True})
    tuning = add(_for_tuning(config, plan), plan.tune_seeds) if is_tuned else []
    return Candidate(values=values, tuning=tuning, reported=add(config, plan.seeds))


def can_step(config: Config, key: str, value: Any) -> bool:
    """Whether tuning can step from `value`: it is a positive number, and `config` uses its `key`."""
    return type(value) in (int, float) and 0 < value < math.inf and not is_under(key, unused_prefixes(config))


def unmeasured(config: Config, *, by_client: bool) -> Config:
    """`config`, set to measure only what tuning reads: one score on validation data, by client if `by_client`."""
    name, scoring = main_score(config).name, config.eval
    entry = asked_metrics(scoring, config.data.task).get(name)
    changes = {
        "barrier.every": 0,
        "diagnostics.every": 0,
        "stream.earlier_tasks": 0,
        "eval.for_tuning": True,
        "eval.every": scoring.every if scoring.patience else 1,
        "eval.metrics": [],
        "eval.by": entry or scoring.by,
        "eval.positive": scoring.positive if entry else None,
        "eval.lower_is_better": [name] if name in scoring.lower_is_better else [],
        "eval.clients": by_client and scoring.clients,
    }
    if "clock." in measuring_prefixes(config):
        changes |= {f"clock.{key}": None for key in type(config.clock).model_fields}
    return load_config(config, changes)


def as_resolved(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """The values as the config spells them, so that `FedAvg` and `fedavg` get one label."""
    resolved = flat_settings(config)
    return {key: resolved.get(key, value) for key, value in settings.items()}


def _share_clocks(plan: Plan) -> None:
    """Give each arm that has no clock the clock of the arms beside it, if they agree, so that all have a time."""
    clocks: dict[str, list[dict[str, Any]]] = {}
    untimed = []
    for row in plan.rows:
        config = row_config(plan, row, points(row.grid)[0])
        if config.clock.is_set or config.protocol.name in ("fedbuff", "fedasync"):
            clocks.setdefault(row.group, []).append(config.clock.model_dump(exclude_none=True))
        else:
            untimed.append(row)
    for row in untimed:
        if (beside := clocks.get(row.group)) and all(clock == beside[0] for clock in beside):
            # Any key switches the clock on, so a default is spelled out.
            row.settings |= {f"clock.{key}": value for key, value in (beside[0] or {"spread": 1.0}).items()}


def _given_candidates(plan: Plan, row: Row, configs: list[Config], cells: dict[str, Config]) -> list[Candidate]:
    """The candidates of the `configs` of the grid of `row`. `tuning_search.py` adds others as their results come in."""
    distinct: dict[str, tuple[Config, dict[str, Any]]] = {}
    for config, given in zip(configs, points(row.grid), strict=True):
        values = as_resolved(dict.fromkeys(row.grid) | given, config)
        _check_start(row, config, values)
        distinct.setdefault(cell_name(config, by_root=plan.by_root), (config, values))
    # A key that this arm's method ignores has only one value left, and no step would change a run.
    tuned = [
        key
        for key in row.grid
        if len({show(values[key]) for _, values in distinct.values()}) > 1
        or (plan.tune_steps != 0 and any(can_step(config, key, values[key]) for config, values in distinct.values()))
    ]
    if "rounds" in tuned and plan.tune_rounds is not None:
        raise InputError("rounds cannot be tuned under --tune-rounds, which gives every candidate the same length")
    return [
        make_candidate(plan, config, {key: values[key] for key in tuned}, cells, is_tuned=bool(tuned))
        for config, values in distinct.values()
    ]


def _check_start(row: Row, config: Config, values: dict[str, Any]) -> None:
    """Refuse a key that tuning cannot judge, or that has no values and no number to start from."""
    for key, value in values.items():
        if is_under(key, measuring_prefixes(config)):
            raise InputError(f"{key} changes only what is measured, so it cannot be tuned; use --vary")
        if not (row.grid[key] or can_step(config, key, value) or is_under(key, unused_prefixes(config))):
            raise InputError(
                f"{row.label}: tuning starts at a positive number, and {key} is {show(value)}. "
                f"Give values to try, or one to start at, as in --tune {key}=A,B"
            )


def _check_tuning(plan: Plan) -> None:
    tuned = {key for row in plan.rows for key in row.candidates[0].values}
    if plan.tune_steps is not None and not 0 <= plan.tune_steps <= MAX_STEPS:
        raise InputError(f"--tune-steps must be between 0 and {MAX_STEPS}, not {plan.tune_steps}")
    for key in (key for row in plan.rows for key, values in row.grid.items() if not values and key not in tuned):
        reason = "--tune-steps is 0" if plan.tune_steps == 0 else "no arm's training uses it"
        raise InputError(f"tuning {key} would change nothing, because {reason}")
    for option, is_given in (("--tune-rounds", plan.tune_rounds is not None), ("--tune-steps", plan.tune_steps)):
        if is_given and not tuned:
            raise InputError(f"{option} would change nothing, because no arm is tuned; give --tune")


def _for_tuning(config: Config, plan: Plan) -> Config:
    # Where tasks are judged on their training set, a validation split would say nothing.
    held_out = config.data.validation or (0 if config.scores_training_set else VALIDATION_SHARE)
    rounds = config.rounds if plan.tune_rounds is None else plan.tune_rounds
    if plan.tune_rounds is not None:
        if config.privacy.epsilon is not None:
            raise InputError("--tune-rounds would tune under less noise than privacy.epsilon needs for the whole run")
        if not 1 <= rounds <= config.rounds:
            raise InputError(f"--tune-rounds must be between 1 and the run's {config.rounds:,} rounds, not {rounds}")
        if rounds <= config.client.warmup_rounds:
            raise InputError(
                f"--tune-rounds {rounds} would end within client.warmup_rounds, before the full learning rate"
            )
    return unmeasured(load_config(config, {"data.validation": held_out, "rounds": rounds}), by_client=plan.by_client)


def _check_comparable(configs: list[Config], groups: list[list[Config]]) -> None:
    """Refuse `configs` that are judged by different scores, or arms of one of the `groups` whose units differ."""
    if len({config.data.task for config in configs}) > 1:
        raise InputError("data.task differs between runs, and the scores of two tasks cannot be compared")
    if len(scores := {_judge(config): None for config in configs}) > 1:
        raise InputError(f"eval.by differs between runs ({' and '.join(scores)}); a comparison goes by one metric")
    for group in groups:
        if group[0].data.is_regression and len({config.data.label_column for config in group}) > 1:
            raise InputError("data.label_column differs between arms, whose errors would be in different units")
        if len({config.eval.positive for config in group}) > 1:
            raise InputError("eval.positive differs between arms, whose metrics would describe different classes")
    if any(config.eval.for_tuning for config in configs):
        raise InputError("eval.for_tuning would leave the reported runs with no test score; tuning sets it by itself")
    if any(config.privacy.hides_clients for config in configs):
        raise InputError(
            "a comparison trains on the same clients many times, so no run's ε would cover its tables, and secret "
            "noise cannot be paired by seed; on public data, set privacy.public_data = true"
        )


def _judge(config: Config) -> str:
    """The name, or the import path, of the metric that judges `config`."""
    name = main_score(config).name
    return asked_metrics(config.eval, config.data.task).get(name, name)


def _check_target(target: float | None, configs: list[Config]) -> None:
    if target is None:
        return
    if all(config.stream.name != "none" for config in configs):
        raise InputError("--target does nothing on a stream, whose score starts over with each task; leave it out")
    score = main_score(configs[0])
    if score.format.is_share or score.name in CLASS_METRICS:
        if not 0 < target <= 1:
            raise InputError(f"--target is the {score.noun}, above 0 and at most 1, as in 0.55, not {target}")
    elif score.name == "rmse" and not 0 < target < math.inf:
        raise InputError(f"--target is an RMSE above 0, in the label's units, not {target}")
    elif not math.isfinite(target):
        raise InputError(f"--target is a finite {score.noun}, not {target}")
