"""`fedalign fuse`: align models and average them into one."""

from collections.abc import Sequence
from pathlib import Path

from fedalign.commands.measuring import measure_pairs
from fedalign.commands.model_set import Member, ModelSet
from fedalign.commands.outputs import model_outputs, save_model, write_report
from fedalign.commands.results import members_table, number
from fedalign.commands.terminal import Terminal
from fedalign.config import Config
from fedalign.fusion import Barrier, Soup, align_many, fusion_barrier, greedy_soup, merge
from fedalign.fusion.states import normalised
from fedalign.hardware import true_float32
from fedalign.report.text import Table, percent

# The paths to draw grow with the square of the models.
REPORTED_MODELS = 5
_LARGE_BARRIER = 0.05
_SOUP_TRAINING_EXAMPLES = 10_000


@true_float32()
def fuse_models(
    paths: Sequence[Path], config: Config, out: Path, *, repair: bool, weights: Sequence[float] | None, soup: bool
) -> None:
    shares = normalised(weights, len(paths))
    out, report = model_outputs(out, report=config.output.report)
    terminal, bench, method = Terminal(), ModelSet(config, paths), config.barrier.align
    calibration, given = bench.calibration(), [member.state for member in bench.members]
    parts, tables = bench.members, []
    if bench.has_batchnorm:
        parts = [bench.member(part.name, merge(bench.model, [part.state], calibration=calibration)) for part in parts]
    terminal.table(members_table(parts, "Models" + ", with BatchNorm re-estimated" * bench.has_batchnorm))
    terminal.warn(bench.warnings)

    found = align_many(bench.model, given, method=method, batches=calibration, seed=config.seed)
    terminal.warn(found[-1].notes)
    states = [alignment.state for alignment in found]
    if soup:
        split, limit = ("validation", None) if bench.size("validation") else ("train", _SOUP_TRAINING_EXAMPLES)
        if split == "train":
            terminal.warn(["the soup is chosen on training data; to hold some out, train with data.validation set"])
        chosen = greedy_soup(bench.model, states, bench.batches(split, limit), calibration=calibration, repair=repair)
        state, shares = chosen.state, normalised([index in chosen.kept for index in range(len(states))], len(states))
        tables.append(_soup_table(bench, parts, chosen, split))
    else:
        state = merge(bench.model, states, shares, calibration=calibration, repair=repair)
    fused = bench.member(str(out), state)
    save_model(state, out, bench.description)

    barrier = fusion_barrier(fused.score, [part.score for part in parts], shares)
    tables.append(_fused_table(bench, fused, shares, barrier, repair))
    for table in tables:
        terminal.table(table)
    if barrier.accuracy > _LARGE_BARRIER and (method == "none" or not repair):
        advice = "--align weight" if method == "none" else "--repair"
        terminal.warn([f"the fused model is much less accurate than its parts; try {advice}"])
    terminal.say(f"Model: {out}")
    if report:
        shown = parts[:REPORTED_MODELS]
        study = measure_pairs(bench, terminal, shown, method, repair=repair, joint=found)
        write_report(report, "A fused model", bench, terminal, study, tables)


def _soup_table(bench: ModelSet, parts: Sequence[Member], soup: Soup, split: str) -> Table:
    rows = [
        [
            f"{index + 1}. {parts[index].name}",
            "yes" if index in soup.kept else "no",
            *(percent(value, 2) for value in (soup.alone[index], added, parts[index].score.accuracy)),
        ]
        for index, added in soup.tried.items()
    ]
    name = "Validation" if split == "validation" else "Training"
    caption = f"In the order that they were tried. A model is kept unless it lowers the soup's {name.lower()} accuracy."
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
