"""`fedalign fuse`: align models and merge them into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fedalign.cli.merging.baselines import FUSED, PLAIN_MEAN, Comparison
from fedalign.cli.merging.measuring import measure_pairs
from fedalign.cli.merging.methods import RULES, Method, chosen_method
from fedalign.cli.merging.model_set import Member, ModelSet
from fedalign.cli.merging.outputs import model_outputs, save_model, scratch_folder, write_page, write_report
from fedalign.cli.merging.parents import Parents
from fedalign.cli.merging.results import members_table, number
from fedalign.cli.merging.search import Search, described, run_search
from fedalign.cli.merging.terminal import Terminal
from fedalign.config import Config
from fedalign.config.model import HUBS
from fedalign.errors import InputError
from fedalign.fusion import Alignment, Barrier, Soup, align, align_many, fusion_barrier, greedy_soup
from fedalign.fusion.deltas import likeness
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.states import State, normalised, snapshot
from fedalign.report.text import Table, percent, printable
from fedalign.training import objective_of
from fedalign.training.hardware import true_float32

# The paths to draw grow with the square of the models.
REPORTED_MODELS = 5
_LARGE_BARRIER = 0.05
_SOUP_TRAINING_EXAMPLES = 10_000
# The least correlation with the base that shows descent from it. Matching raises that of any two models.
_LIKENESS, _LIKENESS_ALIGNED = 0.2, 0.9


@true_float32()
def fuse_models(
    paths: Sequence[Path],
    config: Config,
    out: Path,
    *,
    repair: bool,
    weights: Sequence[float] | None,
    soup: bool,
    method: str = "mean",
    base: Path | None = None,
    grids: Mapping[str, Sequence[float]] | None = None,
    own_data: Sequence[tuple[str, Config]] = (),
) -> None:
    """The arguments are the command's options. `grids` has the values of --scale, --density and --ridge."""
    chosen = chosen_method(method, weights, len(paths), grids or {})
    if soup and (chosen.name != "mean" or own_data):
        raise InputError("--soup averages models of one data set; leave out --method and --data")
    out, report = model_outputs(out, report=config.output.report)
    is_pretrained = bool(config.model.init) or config.model.name in HUBS
    needs_base = chosen.name in RULES or (chosen.rule is not None and is_pretrained)
    with scratch_folder(out) as folder:
        parents = Parents(config, paths, own_data, folder, base=base, needs_base=needs_base)
        _fuse(parents, chosen, out, report, repair=repair, soup=soup)


def _fuse(parents: Parents, method: Method, out: Path, report: Path | None, *, repair: bool, soup: bool) -> None:
    terminal, bench, shares = Terminal(), parents.bench, method.shares
    parts, alignment = [parent.member for parent in parents.models], bench.config.barrier.align
    has_one_task = len(parents.tasks) == 1
    if has_one_task:
        terminal.table(members_table(parts, "Models" + ", with BatchNorm re-estimated" * parents.has_batchnorm))
    terminal.warn(parents.warnings)
    if method.name == "regmean" and has_one_task:
        terminal.warn(["RegMean measures every model on the same data, and gains most if each has its own; see --data"])

    found = _aligned(parents)
    terminal.warn(found[-1].notes)
    states = parents.with_whole_heads([one.state for one in found], shares)
    tables, search, settings = [], None, dict[str, float]()
    if soup:
        state, shares, table = _soup(parents, states, terminal, repair)
        tables.append(table)
    else:
        state, settings, search = _merged(parents, method, states, terminal, repair)
    save_model(state, out, bench.config, parents.description)

    comparison = _compared(parents, method.shares, states if method.name != "mean" else None)
    scores = comparison.add(FUSED, state)
    del state
    recipe = ", ".join(filter(None, ["greedy soup" if soup else method.name, described(settings)]))
    if is_mean := method.name == "mean" and has_one_task:
        barrier = fusion_barrier(scores[0], [part.score for part in parts], shares)
        fused = Member(printable(str(out)), {}, scores[0], bench.scored)
        tables.append(_fused_table(bench, fused, shares, barrier, repair))
        if barrier.accuracy > _LARGE_BARRIER and (alignment == "none" or not repair):
            advice = "--align weight" if alignment == "none" else "--repair"
            terminal.warn([f"the fused model is much less accurate than its parts; try {advice}"])
    tables.append(comparison.table(recipe))
    for table in ([search.table()] if search else []) + tables:
        terminal.table(table)
    terminal.say(f"Model: {out}")
    if report and is_mean:
        joint = None if parents.base else found
        study = measure_pairs(bench, terminal, parts[:REPORTED_MODELS], alignment, repair=repair, joint=joint)
        write_report(report, "A fused model", bench, terminal, study, tables, first=comparison.facts())
    elif report:
        from fedalign.cli.merging.page import merge_page  # Matplotlib takes a second to import

        page = merge_page(bench.config, recipe, comparison.facts(), tables, search, terminal.warnings)
        write_page(report, page, terminal)


def _aligned(parents: Parents) -> list[Alignment]:
    """The models in their base's order of units, or without a base in the first one's."""
    config, base = parents.bench.config, parents.base
    method, given = config.barrier.align, [parent.state for parent in parents.models]
    options: dict[str, Any] = {"method": method, "batches": parents.calibration, "seed": config.seed}
    if method == "none":
        found = [Alignment(state, {}, 0) for state in given]
    elif base is None:
        found = align_many(parents.model, [dict(state) for state in given], **options)
    else:
        each = (align(parents.model, dict(base), dict(state), **options) for state in given)
        found = [replace(one, state=parents.store(one.state)) for one in each]
    if base is not None:
        _check_descent(parents, base, found)
    return found


def _check_descent(parents: Parents, base: State, found: Sequence[Alignment]) -> None:
    # Weight decay alone can erase an embedding's unused rows.
    tables = {id(one.weight) for one in parents.model.modules() if isinstance(one, nn.Embedding)}
    named = {name: one for name, one in parents.model.named_parameters() if name not in parents.averaged}
    matrices = [name for name, one in named.items() if one.ndim > 1 and id(one) not in tables]
    for parent, aligned in zip(parents.models, found, strict=True):
        given = likeness(base, parent.state, matrices)
        if given < _LIKENESS and likeness(base, aligned.state, matrices) < _LIKENESS_ALIGNED:
            raise InputError(
                f"{parent.member.name} was not trained from {parents.base_name}, or has moved too far from it: their "
                f"weights' correlation is {given:.2f}. Name the model that all were trained from with --base. Models "
                "from different starts have no base; merge those with --align weight, and --method mean or regmean"
            )


def _merged(
    parents: Parents, method: Method, states: Sequence[State], terminal: Terminal, repair: bool
) -> tuple[State, dict[str, float], Search | None]:
    """The merged model, ready to use; its settings; and the search for those, if there was a choice."""
    mixer = Mixer(parents.model, states, parents.calibration, repair)
    models = ((settings, mixer._finish(state, method.shares)) for settings, state in method.candidates(parents, states))
    if method.size == 1:
        settings, model = next(models)
        return snapshot(model), settings, None
    search, state = run_search(parents, method, models, terminal)
    return state, search.best.settings, search


def _compared(parents: Parents, shares: Sequence[float], aligned: Sequence[State] | None) -> Comparison:
    """The parents and all that a merge is set beside. `aligned` is None if their mean is the merge itself."""
    comparison = Comparison(parents)
    means = {"Base": [parents.base]} if parents.base and not parents.averaged else {}
    means[PLAIN_MEAN] = parents.with_whole_heads([parent.state for parent in parents.models], shares)
    if aligned and parents.bench.config.barrier.align != "none":
        means["Aligned mean"] = list(aligned)
    for label, states in means.items():
        model = Mixer(parents.model, states, parents.calibration, False).load(shares if len(states) > 1 else [1.0])
        comparison.add(label, model.state_dict())
    return comparison


def _soup(
    parents: Parents, states: Sequence[State], terminal: Terminal, repair: bool
) -> tuple[State, list[float], Table]:
    bench, parts = parents.bench, [parent.member for parent in parents.models]
    split, limit = ("validation", None) if bench.size("validation") else ("train", _SOUP_TRAINING_EXAMPLES)
    terminal.warn(parents.doubts_of_choice("soup", split))
    soup = greedy_soup(bench.model, states, bench.batches(split, limit), calibration=parents.calibration, repair=repair)
    shares = normalised([index in soup.kept for index in range(len(states))], len(states))
    return soup.state, shares, _soup_table(bench, parts, soup, split)


def _soup_table(bench: ModelSet, parts: Sequence[Member], soup: Soup, split: str) -> Table:
    metric, harm = ("accuracy", "lowers") if objective_of(bench.model).has_accuracy else ("loss", "raises")
    rows = [
        [
            f"{index + 1}. {parts[index].name}",
            "yes" if index in soup.kept else "no",
            *(
                number(value) if metric == "loss" else percent(value, 2)
                for value in (soup.alone[index], added, getattr(parts[index].score, metric))
            ),
        ]
        for index, added in soup.tried.items()
    ]
    name = "Validation" if split == "validation" else "Training"
    caption = f"In the order that they were tried. A model is kept unless it {harm} the soup's {name.lower()} {metric}."
    caption += " BatchNorm is re-estimated for every figure here, as for the fused model." * bench.has_batchnorm
    header = ["Model", "Kept", f"{name}, alone", f"{name}, added", "Test, alone"]
    return Table("Greedy soup", header, rows, caption, text_columns=2)


def _fused_table(bench: ModelSet, fused: Member, shares: Sequence[float], barrier: Barrier, repair: bool) -> Table:
    steps = [f"Alignment: {bench.config.barrier.align}", *["REPAIR"] * repair]
    steps += ["BatchNorm re-estimated, in the parts too"] * bench.has_batchnorm
    scored = f"{fused.score.examples:,} test {fused.scored}"
    caption = f"On all {scored}. {'; '.join(steps)}. Below zero, it beats its parts."
    header = ["Model", "Shares", "Accuracy", "Loss", "Loss barrier", "Accuracy barrier"]
    row = [
        fused.name,
        " ".join(f"{share:.3g}" for share in shares),
        percent(fused.score.accuracy, 2),
        number(fused.score.loss),
        number(barrier.loss, signed=True),
        percent(barrier.accuracy),
    ]
    return Table("Fused", header, [row], caption, text_columns=2)
