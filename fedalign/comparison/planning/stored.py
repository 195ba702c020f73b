"""Carry a comparison on from the plan that its folder stores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedalign.comparison.folder import CELLS_FOLDER, read_plan
from fedalign.comparison.plan import Plan
from fedalign.comparison.planning.arms import Arm, find_baseline
from fedalign.comparison.planning.cells import lay_out, row_config, seed_lists
from fedalign.comparison.planning.grids import points
from fedalign.config import Config
from fedalign.config.identity import training_signature
from fedalign.config.loading import PATH_KEYS, with_absolute_paths
from fedalign.errors import InputError
from fedalign.runs.migrations.comparisons import recovered_request
from fedalign.runs.moved import moved_with
from fedalign.runs.record import FORMAT


def stored_plan(folder: Path) -> Plan:
    """The plan in `folder`, with the paths that its inputs have if they moved along with it."""
    plan = read_plan(folder)
    if not plan.config:
        plan = Plan.model_validate(recovered_request(plan.model_dump(), folder / CELLS_FOLDER))
    for settings in (plan.config, *(row.settings for row in plan.rows)):
        settings |= {key: moved_with(folder, settings[key]) for key in PATH_KEYS if settings.get(key)}
    for row in plan.rows:
        row.grid |= {
            key: [one and moved_with(folder, one) for one in row.grid[key]] for key in row.grid.keys() & PATH_KEYS
        }
    return plan


def carried_on(
    stored: Plan,
    overrides: Mapping[str, Any],
    *,
    seeds: int | None,
    tune_seeds: int | None,
    baseline: str | None,
    **options: Any,
) -> tuple[Plan, dict[str, Config]]:
    """The `stored` plan with these changes, and each cell's config by name. An argument that is None changes nothing.

    The `options` are other fields of the plan. The `overrides` may change how the runs are carried out, what they
    measure and where their inputs lie, but not what they train.
    """
    given = {name: value for name, value in options.items() if value is not None}
    plan = stored.model_copy(update=given | {"format": FORMAT, "failures": {}}, deep=True)
    counts = (len(old) if new is None else new for new, old in ((seeds, plan.seeds), (tune_seeds, plan.tune_seeds)))
    plan.seeds, plan.tune_seeds = seed_lists(plan.seeds[0], *counts)
    if len(plan.seeds) < len(stored.seeds):
        raise InputError(f"--seeds {seeds} would drop results, since the comparison has {len(stored.seeds)} seeds")
    for key, value in with_absolute_paths(overrides, Path.cwd()).items():
        if value != plan.config.get(key):
            _override(plan, key, value)
    if baseline is not None:
        chosen = find_baseline(_arms(plan), baseline)
        for row in plan.rows:
            row.baseline = row.arm == chosen.label
    return plan, lay_out(plan)


def _override(plan: Plan, key: str, value: Any) -> None:
    if owner := next((row for row in plan.rows if key in row.settings or key in row.grid), None):
        raise InputError(f"--set {key} would not reach {owner.label}, which sets or tunes it; start a new comparison")

    def trained() -> list[str]:
        return [training_signature(row_config(plan, row, points(row.grid)[0])) for row in plan.rows]

    before = trained()
    plan.config[key] = value
    # Under public_data the noise follows from the seed, as a comparison's always has.
    if trained() != before and key != "privacy.public_data":
        raise InputError(
            f"--set {key} would change what the folder's runs train or are judged by; "
            "start a new comparison from the config"
        )


def _arms(plan: Plan) -> list[Arm]:
    """Each arm, with the settings that it has in every group."""
    settings: dict[str, dict[str, Any]] = {}
    for row in plan.rows:
        common = settings.get(row.arm, row.settings)
        settings[row.arm] = {key: value for key, value in common.items() if row.settings.get(key) == value}
    return [Arm(label, own, {}) for label, own in settings.items()]
