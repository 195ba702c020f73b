"""`fedalign fuse`: align models, merge them into one, and compare the result with its parents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fedalign.cli.merging.baselines import FUSED, compared
from fedalign.cli.merging.methods import RULES, MergeMethod, Search, chosen_method, described, run_search
from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.outputs import Terminal, model_outputs, save_model, scratch_folder, write_page
from fedalign.cli.merging.paths import measure_pairs
from fedalign.cli.merging.tables import members_table, number, shown
from fedalign.cli.merging.unseen import UnseenExamples, unseen_examples
from fedalign.config import Config
from fedalign.config.model import HUBS
from fedalign.errors import InputError
from fedalign.fusion import Alignment, Score, align, align_many, fusion_barrier, greedy_soup, score
from fedalign.fusion.barriers import metric_fusion_barrier
from fedalign.fusion.deltas import likeness
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.states import State, normalised, snapshot
from fedalign.report.text import TextTable, printable
from fedalign.training.hardware import true_float32
from fedalign.util.formats import percent

# The paths to draw grow with the square of the models.
REPORTED_MODELS = 5
_LARGE_BARRIER = 0.05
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
    """Merge the models at `paths` into `out`. The arguments are the command's options.

    `grids` has the values of --scale, --density and --ridge.
    """
    chosen = chosen_method(method, weights, len(paths), grids or {})
    if soup and (chosen.name != "mean" or own_data):
        raise InputError("--soup averages models of one data set; leave out --method and --data")
    out, report = model_outputs(out, report=config.output.report)
    is_pretrained = bool(config.model.init) or config.model.name in HUBS
    needs_base = chosen.name in RULES or (chosen.rule is not None and is_pretrained)
    with scratch_folder(out) as folder:
        models = ModelSet(config, paths, own_data, folder=folder, base=base, needs_base=needs_base)
        models.check_output(out)
        _fuse(models, chosen, out, report, repair=repair, soup=soup)


def _fuse(models: ModelSet, method: MergeMethod, out: Path, report: Path | None, *, repair: bool, soup: bool) -> None:
    terminal, shares, alignment = Terminal(), method.shares, models.config.barrier.align
    choices = ["soup"] if soup else method.varied
    if choices:
        models.judging.check_can_choose(choices[0])
    has_one_data_set = len(models.datasets) == 1
    if has_one_data_set:
        terminal.table(members_table(models.members, models.judging.asked))
    terminal.warn(models.near_chance())
    if method.name == "regmean" and has_one_data_set:
        terminal.warn(["RegMean measures every model on the same data, and gains most if each has its own; see --data"])

    found = _aligned(models)
    terminal.warn(found[-1].notes)
    unseen = unseen_examples(models, choices[0]) if choices else None
    states = models.with_whole_heads([one.state for one in found], shares)
    tables, search, settings = [], None, dict[str, float]()
    if soup and unseen:
        state, shares, table = _soup(models, states, unseen, repair)
        tables.append(table)
    else:
        state, settings, search = _merged(models, method, states, unseen, terminal, repair)
    save_model(state, out, models.config, models.description)

    recipe = ", ".join(filter(None, ["greedy soup" if soup else method.name, described(settings)]))
    comparison = compared(models, method.shares, states if method.name != "mean" else None)
    fused = comparison.add(FUSED, state)[0]
    del state
    if is_mean := method.name == "mean" and has_one_data_set:
        tables.append(_fused_table(models, out, fused, shares, terminal, repair))
    tables += comparison.tables(recipe)
    for table in ([search.table()] if search else []) + tables:
        terminal.table(table)
    answer = comparison.answer()
    terminal.say(f"{answer}\nModel: {out}")
    if report is None:
        return
    from fedalign.cli.merging.page import merge_page, paths_page  # Matplotlib takes a second to import

    if is_mean:
        members, joint = models.members[:REPORTED_MODELS], None if models.base else found
        study = measure_pairs(models, terminal, members, alignment, repair=repair, joint=joint)
        page = paths_page("A fused model", models, terminal, study, tables, answer=answer, first=comparison.facts())
    else:
        page = merge_page(models.config, recipe, answer, comparison.facts(), tables, search, terminal.warnings)
    write_page(report, page, terminal)


def _aligned(models: ModelSet) -> list[Alignment]:
    """The models in their base's order of units, or without a base in the first model's order."""
    config, base = models.config, models.base
    method, given = config.barrier.align, [member.state for member in models.members]
    options: dict[str, Any] = {"method": method, "batches": models.training_sample, "seed": config.seed}
    if method == "none":
        found = [Alignment(state, {}, 0) for state in given]
    elif base is None:
        found = align_many(models.model, [dict(state) for state in given], **options)
    else:
        each = (align(models.model, dict(base), dict(state), **options) for state in given)
        found = [replace(one, state=models.store(one.state)) for one in each]
    if base is not None:
        _check_descent(models, base, found)
    return found


def _check_descent(models: ModelSet, base: State, found: Sequence[Alignment]) -> None:
    """Refuse a model whose weights, as given and as aligned in `found`, show no descent from `base`."""
    # Weight decay alone can erase an embedding's unused rows.
    tables = {id(one.weight) for one in models.model.modules() if isinstance(one, nn.Embedding)}
    named = {name: one for name, one in models.model.named_parameters() if name not in models.averaged}
    matrices = [name for name, one in named.items() if one.ndim > 1 and id(one) not in tables]
    for member, aligned in zip(models.members, found, strict=True):
        given = likeness(base, member.state, matrices)
        if given < _LIKENESS and likeness(base, aligned.state, matrices) < _LIKENESS_ALIGNED:
            raise InputError(
                f"{member.name} was not trained from {models.base_name}, or has moved too far from it: their "
                f"weights' correlation is {given:.2f}. Name the model that all were trained from with --base. Models "
                "from different starts have no base; merge those with --align weight, and --method mean or regmean"
            )


def _merged(
    models: ModelSet,
    method: MergeMethod,
    states: Sequence[State],
    unseen: UnseenExamples | None,
    terminal: Terminal,
    repair: bool,
) -> tuple[State, dict[str, float], Search | None]:
    """The merged model, ready to use; its settings; and the search for those on the `unseen` examples, if any."""
    mixer = Mixer(models.model, states, models.training_sample, repair)
    candidates = (
        (settings, mixer.finish(state, method.shares)) for settings, state in method.candidates(models, states)
    )
    if unseen is None:
        settings, model = next(candidates)
        return snapshot(model), settings, None
    search, state = run_search(method, candidates, unseen, terminal, models.judging)
    return state, search.best.settings, search


def _soup(
    models: ModelSet, states: Sequence[State], unseen: UnseenExamples, repair: bool
) -> tuple[State, list[float], TextTable]:
    """The greedy soup of `states`, each model's share in it, and the table of its choices."""
    metric = models.judging.by
    options: dict[str, Any] = {"repair": repair, "by": metric.name, "metrics": models.judging.deciding}
    soup = greedy_soup(models.model, states, unseen.batches[0], calibration=models.training_sample, **options)
    harm = "raises" if metric.better == "lower" else "lowers"
    rows = [
        [
            f"{index + 1}. {models.members[index].name}",
            "yes" if index in soup.kept else "no",
            *(
                shown(value, metric)
                for value in (soup.alone[index], added, models.members[index].score.figures[metric.name])
            ),
        ]
        for index, added in soup.tried.items()
    ]
    caption = "In the order that they were tried. "
    caption += f"A model is kept unless it {harm} the soup's {metric.noun} on {unseen.phrase}."
    if models.has_batchnorm:
        caption += " BatchNorm is re-estimated for the validation figures, as for the fused model."
    header = ["Model", "Kept", "Validation, alone", "Validation, added", "Test, alone"]
    shares = normalised([index in soup.kept for index in range(len(states))], len(states))
    return soup.state, shares, TextTable("Greedy soup", header, rows, caption, text_columns=2)


def _fused_table(
    models: ModelSet, out: Path, fused: Score, shares: Sequence[float], terminal: Terminal, repair: bool
) -> TextTable:
    """The score of the mean that was saved to `out`, and its fusion barrier. A large barrier gets a warning."""
    alignment, parts = models.config.barrier.align, [member.score for member in models.members]
    steps = [f"Alignment: {alignment}", "REPAIR"] if repair else [f"Alignment: {alignment}"]
    if models.has_batchnorm:
        steps.append("BatchNorm re-estimated, for the barriers in the parts too")
        mixers = (Mixer(models.model, [member.state], models.training_sample, False) for member in models.members)
        parts = [score(mixer.load([1.0]), models.data.batches("test"), models.judging.metrics) for mixer in mixers]
    barrier = fusion_barrier(fused, parts, shares)
    if barrier.accuracy > _LARGE_BARRIER and (alignment == "none" or not repair):
        advice = "--align weight" if alignment == "none" else "--repair"
        terminal.warn([f"the fused model is much less accurate than its parts; try {advice}"])
    caption = f"On all {fused.examples:,} test {models.data.unit}. {'; '.join(steps)}. Below zero, it beats its parts."
    header = ["Model", "Shares", "Accuracy", "Loss", "Loss barrier", "Accuracy barrier"]
    row = [printable(str(out)), " ".join(f"{share:.3g}" for share in shares), percent(fused.accuracy, 2)]
    row += [number(fused.loss), number(barrier.loss, signed=True), percent(barrier.accuracy)]
    for one in models.judging.asked:
        header += [one.label, f"{one.label} barrier"]
        values = fused.metrics[one.name], metric_fusion_barrier(one.name, one.sign, fused, parts, shares)
        row += [shown(value, one) for value in values]
    return TextTable("Fused", header, [row], caption, text_columns=2)
