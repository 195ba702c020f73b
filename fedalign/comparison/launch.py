"""Plan a comparison, check it, run what is missing and write the results."""

import importlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedalign.comparison.cluster.cells import cluster_address, hardware_notes, joined
from fedalign.comparison.export import write_results
from fedalign.comparison.folder import Outcomes, check_usable, claim, write_plan
from fedalign.comparison.page import build_page
from fedalign.comparison.plan import Plan
from fedalign.comparison.planning import GridSource, make_plan, read_grid
from fedalign.comparison.results import ComparisonResults, read_results
from fedalign.comparison.schedule import Progress, run_cells, usable_cores, waiting_cells
from fedalign.config import Config, ConfigSource, Overrides, load_config
from fedalign.config.loading import find_config
from fedalign.errors import InputError
from fedalign.report.text import counted
from fedalign.simulation.object_paths import take_objects
from fedalign.util.objects import lending

if TYPE_CHECKING:
    from fedalign.comparison.reuse import Placement


class Comparison(ComparisonResults):
    """A comparison, as `compare` and `load_comparison` return it. A notebook shows it as its page.

    Attributes:
        path: Its folder.
        arms: An `ArmResult` for each arm in each setting.
    """

    def _repr_html_(self) -> str:
        return build_page(self)[0].embedded()


def load_comparison(path: str | os.PathLike[str]) -> Comparison:
    """Read the comparison in the folder `path`, working its results out afresh from its runs."""
    results = read_results(path)
    return Comparison(**{field.name: getattr(results, field.name) for field in fields(results)})


def compare(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    vary: GridSource = (),
    tune: GridSource = (),
    seeds: int = 3,
    tune_seeds: int = 1,
    baseline: str | None = None,
    target: float | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    model: Any = None,
    data: Any = None,
    methods: Sequence[Any] = (),
    tune_rounds: int | None = None,
) -> Comparison:
    """Run the config's arms, or the grid of `vary`, and write tables, plots and a report to `out`.

    Cells that `out` already holds are reused or resumed, unless their code or their first weights have changed. A cell
    that diverges or fails raises nothing: it is shown so in the result. With RAY_ADDRESS set, the cells run on that
    Ray cluster, whose nodes must share `out`.

    Args:
        config: The experiment. This, `overrides`, `model`, `data` and `methods` are as for `fedalign.run`. Arms and
            grids may hold objects too.
        vary: Keys with lists of values to run, as a mapping or as "key=a,b" strings.
        tune: Likewise, the values among which each arm gets its best, by validation accuracy or RMSE.
        seeds: How many seeds to report.
        tune_seeds: How many other seeds to tune on.
        baseline: The arm that the others are compared with; by default the first.
        target: Count the rounds to this accuracy, or in regression this RMSE; by default to the baseline's last.
        out: The comparison's folder; by default one under `runs/`. A different comparison's folder is refused.
        progress: Report each finished run on standard error.
        tune_rounds: Tune on runs of this many rounds; by default they are as long as the reported ones.
    """
    taken = take_objects(config, overrides, model=model, data=data, methods=methods)
    config, overrides = taken.config, taken.overrides
    varied, tuned = read_grid(taken.grid(vary), "--vary"), read_grid(taken.grid(tune), "--tune")
    for key, name, given in (
        ("model.name", "model", model),
        ("data.name", "data", data),
        ("local.name", "methods", methods or None),
    ):
        if given is not None and key in varied | tuned:
            raise InputError(f"{name}= would be lost, since {key} is varied or tuned; put it among those values")
    base = load_config(config, overrides)
    name = "experiment" if isinstance(config, Config | Mapping) else find_config(config).stem
    plan, cells = make_plan(
        base,
        name=name,
        vary=varied,
        tune=tuned,
        seeds=seeds,
        tune_seeds=tune_seeds,
        tune_rounds=tune_rounds,
        baseline=baseline,
        target=target,
        overridden=set(overrides),
        source=config,
    )
    if os.environ.get("WANDB_RUN_ID") and any(cell.output.wandb for cell in cells.values()):
        raise InputError("WANDB_RUN_ID would log every run of the comparison as one; unset it")
    if out is not None:
        check_usable(Path(out).expanduser())
    # Imported late: PyTorch takes seconds, and a bad request is refused at once.
    from fedalign.comparison.reuse import place_by_default, place_in
    from fedalign.runs.identity import Fingerprints
    from fedalign.runs.plugins import forget_edited_plugins

    with lending(taken.objects):
        forget_edited_plugins()
        if out is None:
            placement = place_by_default(Path("runs", f"{name}-compare"), plan, cells, Fingerprints())
        else:
            placement = place_in(Path(out).expanduser(), plan, cells, Fingerprints())
        comparison = _carry_out(placement, base, progress=progress)
    for run in (run for arm in comparison.arms for run in arm.runs):
        run._objects.update(taken.objects)
    return comparison


def _carry_out(placement: "Placement", base: Config, *, progress: bool) -> Comparison:
    from fedalign.comparison.reuse import set_aside
    from fedalign.simulation.object_factories import check_objects

    folder, plan, cells, outdated = placement.folder, placement.plan, placement.cells, set(placement.changes)
    plan.notes += placement.notes()
    address = cluster_address(cells.values())
    for config in cells.values():
        check_objects(config, on_cluster=bool(address))
    _check_cells(plan, cells, Outcomes(folder, plan), outdated, on_cluster=bool(address))
    with claim(folder):
        with Progress(plan, shown=progress) as display, ExitStack() as stack:
            display.say(
                f"Comparing {counted(len(plan.rows), 'arm')} over {counted(len(plan.seeds), 'seed')} in {folder}"
            )
            for note in plan.notes:
                display.say(note)
            cluster = None
            if address and (pending := _pending(plan, cells, Outcomes(folder, plan), outdated)):
                cluster = stack.enter_context(joined(address, folder, plan, pending, display))
            for cell in outdated:
                set_aside(folder, cell)
            write_plan(folder, plan)
            cores, outcomes = usable_cores(base), Outcomes(folder, plan)
            if cluster:
                cluster.run_cells(outcomes, None if base.engine.workers == "auto" else cores)
            else:
                run_cells(plan, cells, outcomes, cores, display)
        if address:
            plan.notes += hardware_notes(outcomes[name] for name in cells)
        write_plan(folder, plan)
        comparison = load_comparison(folder)
        write_results(comparison)
    return comparison


def _pending(plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, outdated: set[str]) -> dict[str, Config]:
    """The cells that may yet be trained; none if the comparison is finished."""
    if not outdated and not waiting_cells(plan, outcomes)[0]:
        return {}
    return {name: config for name, config in cells.items() if name in outdated or outcomes[name].status == "unfinished"}


def _check_cells(
    plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, outdated: set[str], *, on_cluster: bool
) -> None:
    """Refuse, before any training, a config that cannot run."""
    # Imported before the pool forks, so that no worker pays for PyTorch again.
    launch = importlib.import_module("fedalign.simulation.launch")
    checked: set[str] = set()
    # This machine needs neither the device nor the workers of a cell that runs elsewhere.
    here = {"engine.device": "cpu", "engine.workers": 0}
    for row in plan.rows:
        for candidate in row.candidates:
            for names in (candidate.reported, candidate.tuning):
                pending = [name for name in names if name in outdated or outcomes[name].status == "unfinished"]
                try:
                    if pending and pending[0] not in checked:
                        checked.add(pending[0])
                        launch.check(load_config(cells[pending[0]], here) if on_cluster else cells[pending[0]])
                except InputError as error:
                    raise InputError(f"{row.candidate_label(candidate)}: {error}") from None
