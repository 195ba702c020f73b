"""Plan a comparison, check it, run what is missing and write the results."""

import importlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedalign.comparison.cluster.cells import cluster_address, hardware_notes, joined
from fedalign.comparison.export import write_results
from fedalign.comparison.folder import Outcomes, check_usable, claim, comparison_named_by, write_plan
from fedalign.comparison.page import build_page
from fedalign.comparison.plan import Plan
from fedalign.comparison.planning import GridSource, make_plan, read_grid
from fedalign.comparison.planning.stored import carried_on, stored_plan
from fedalign.comparison.results import ComparisonResults, read_results
from fedalign.comparison.schedule import Progress, run_cells, usable_cores, waiting_cells, warning_once
from fedalign.comparison.tuning_search import Search
from fedalign.config import Config, ConfigSource, Overrides, load_config
from fedalign.config.loading import find_config
from fedalign.errors import InputError
from fedalign.report.text import counted
from fedalign.simulation.object_paths import WithoutObjects, take_objects
from fedalign.util.objects import lending

if TYPE_CHECKING:
    from fedalign.comparison.reuse import Placement

SEEDS, TUNE_SEEDS = 3, 1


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
    seeds: int | None = None,
    tune_seeds: int | None = None,
    baseline: str | None = None,
    target: float | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    model: Any = None,
    data: Any = None,
    methods: Sequence[Any] = (),
    tune_rounds: int | None = None,
    tune_steps: int | None = None,
) -> Comparison:
    """Run the config's arms, or the grid of `vary`, and write tables, plots and a report to `out`.

    Cells that `out` already holds are reused or resumed, unless their code or their first weights have changed. A cell
    that diverges or fails raises nothing: it is shown so in the result. With RAY_ADDRESS set, the cells run on that
    Ray cluster, whose nodes must share `out`.

    Args:
        config: The experiment, as for `fedalign.run`. Or a comparison's folder, to carry that comparison on from its
            stored plan: an argument that is left out then keeps its stored value.
        overrides: As for `fedalign.run`. With a folder they may not change what is trained.
        vary: Keys with lists of values to run, as a mapping or as "key=a,b" strings. The values may be objects.
        tune: The keys for which each arm gets its best value, on validation data. A key may come with values, as in
            `vary`, or alone, as in "client.lr", to start at the config's value. Numbers then step by factors of 2
            until the best is enclosed.
        seeds: How many seeds to report; by default 3.
        tune_seeds: How many other seeds to tune on; by default 1.
        baseline: The arm that the others are compared with; by default the first.
        target: Count the rounds to this score; by default to the baseline's last.
        out: The comparison's folder; by default one under `runs/`. A different comparison's folder is refused.
        progress: Report each finished run on standard error.
        model: As for `fedalign.run`.
        data: As for `fedalign.run`.
        methods: As for `fedalign.run`.
        tune_rounds: Tune on runs of this many rounds; by default they are as long as the reported ones.
        tune_steps: The most steps that tuning takes past the given values, to either side. By default 8, and 3 for a
            whole number; 0 keeps a grid as it is given.
    """
    objects = {"model": model, "data": data, "methods": methods}
    options: dict[str, Any] = {"baseline": baseline, "target": target}
    options |= {"tune_rounds": tune_rounds, "tune_steps": tune_steps}
    if folder := comparison_named_by(config):
        if vary or tune:
            raise InputError(f"{folder} keeps its arms and grids; to add to them, give the config and --out {folder}")
        if out is not None and Path(out).expanduser().resolve() != folder.resolve():
            raise InputError(f"{folder} is carried on in place, so leave --out out, or copy the folder first")
        stored, out = stored_plan(folder), folder
        taken = take_objects(stored.config, overrides, **objects)
        plan, cells = carried_on(stored, taken.overrides, seeds=seeds, tune_seeds=tune_seeds, **options)
    else:
        taken = take_objects(config, overrides, **objects)
        options["seeds"] = SEEDS if seeds is None else seeds
        options["tune_seeds"] = TUNE_SEEDS if tune_seeds is None else tune_seeds
        plan, cells = _new_plan(taken, vary, tune, objects, options)
    if os.environ.get("WANDB_RUN_ID") and any(cell.output.wandb for cell in cells.values()):
        raise InputError("WANDB_RUN_ID would log every run of the comparison as one; unset it")
    if out is not None:
        check_usable(Path(out).expanduser())
    # Imported late: PyTorch takes seconds, and a bad request is refused at once.
    from fedalign.comparison.reuse import place_by_default, place_in
    from fedalign.runs.identity import Fingerprints
    from fedalign.runs.plugins import forget_edited_plugins

    with lending(taken.objects), warning_once():
        forget_edited_plugins()
        if out is None:
            placement = place_by_default(Path("runs", f"{plan.name}-compare"), plan, cells, Fingerprints())
        else:
            placement = place_in(Path(out).expanduser(), plan, cells, Fingerprints())
        comparison = _carry_out(placement, progress=progress)
    for run in (run for arm in comparison.arms for run in arm.runs):
        run._objects.update(taken.objects)
    return comparison


def _new_plan(
    taken: WithoutObjects, vary: GridSource, tune: GridSource, objects: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[Plan, dict[str, Config]]:
    varied, tuned = read_grid(taken.grid(vary), "--vary"), read_grid(taken.grid(tune), "--tune", is_tuned=True)
    for key, name in (("model.name", "model"), ("data.name", "data"), ("local.name", "methods")):
        is_given = bool(objects[name]) if name == "methods" else objects[name] is not None
        if is_given and key in varied | tuned:
            raise InputError(f"{name}= would be lost, since {key} is varied or tuned; put it among those values")
    source, overrides = taken.config, taken.overrides
    base = load_config(source, overrides)
    name = "experiment" if isinstance(source, Config | Mapping) else find_config(source).stem
    return make_plan(base, name=name, vary=varied, tune=tuned, overridden=set(overrides), source=source, **options)


def _carry_out(placement: "Placement", *, progress: bool) -> Comparison:
    from fedalign.simulation.object_factories import check_objects

    folder, plan, cells = placement.folder, placement.plan, placement.cells
    address = cluster_address(cells.values())
    for config in cells.values():
        check_objects(config, on_cluster=bool(address))
    _check_cells(plan, cells, Outcomes(folder, plan), placement.outdated, on_cluster=bool(address))
    # With no workers, so that a value is refused on every machine or on none.
    search = Search(placement, partial(_check, elsewhere=True))
    with claim(folder):
        with Progress(plan, shown=progress) as display, ExitStack() as stack:
            display.say(
                f"Comparing {counted(len(plan.rows), 'arm')} over {counted(len(plan.seeds), 'seed')} in {folder}"
            )
            for note in plan.notes + placement.notes():
                display.say(note)
            outcomes, cluster = Outcomes(folder, plan), None
            if not placement.outdated:
                search.widen(outcomes)
            if address and (pending := _pending(plan, cells, Outcomes(folder, plan), placement.outdated)):
                cluster = stack.enter_context(joined(address, folder, plan, pending, display))
            placement.set_outdated_aside()

            def widen() -> None:
                if search.widen(outcomes):
                    write_plan(folder, plan)

            search.widen(outcomes)
            write_plan(folder, plan)
            engine = load_config({"engine.workers": plan.config.get("engine.workers", "auto")})
            cores = usable_cores(engine)
            if cluster:
                cluster.run_cells(cells, outcomes, None if engine.engine.workers == "auto" else cores, widen)
            else:
                run_cells(plan, cells, outcomes, cores, display, widen)
        notes = plan.notes + placement.notes() + (hardware_notes(outcomes[name] for name in cells) if address else [])
        plan.notes = list(dict.fromkeys(notes))
        write_plan(folder, plan)
        comparison = load_comparison(folder)
        write_results(comparison)
    return comparison


def _pending(plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, outdated: set[str]) -> dict[str, Config]:
    """The cells that may yet be trained; none if the comparison is finished."""
    if not outdated and not waiting_cells(plan, outcomes)[0]:
        return {}
    return {name: config for name, config in cells.items() if name in outdated or outcomes[name].status == "unfinished"}


def _check(config: Config, *, elsewhere: bool) -> None:
    """Refuse `config` if it cannot run. A cell that may run `elsewhere` needs no device or workers here."""
    from fedalign.simulation.launch import check

    check(load_config(config, {"engine.device": "cpu", "engine.workers": 0}) if elsewhere else config)


def _check_cells(
    plan: Plan, cells: Mapping[str, Config], outcomes: Outcomes, outdated: set[str], *, on_cluster: bool
) -> None:
    """Refuse, before any training, a config that cannot run."""
    # Imported before the pool forks, so that no worker pays for PyTorch again.
    importlib.import_module("fedalign.simulation.launch")
    checked: set[str] = set()
    for row in plan.rows:
        for candidate in row.candidates:
            for names in (candidate.reported, candidate.tuning):
                pending = [name for name in names if name in outdated or outcomes[name].status == "unfinished"]
                try:
                    if pending and pending[0] not in checked:
                        checked.add(pending[0])
                        _check(cells[pending[0]], elsewhere=on_cluster)
                except InputError as error:
                    raise InputError(f"{row.candidate_label(candidate)}: {error}") from None
