"""The table that goes with a comparison's answer: each arm's verdict or, for a sweep, a grid of the gains."""

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.columns import (
    Column,
    Gain,
    arm_table,
    difference_column,
    epsilon_column,
    gains,
    in_unit,
    interval_words,
    mean_column,
    models_note,
    partial_note,
    time_columns,
    time_note,
    untuned_note,
    without_repeats,
)
from fedalign.comparison.measures import TIME
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.sweep import Sweep
from fedalign.report.series import is_gossip
from fedalign.report.text import TextTable, describe, show
from fedalign.report.words import capitalised, in_words, key_words, proper
from fedalign.util.formats import MISSING

AT_EDGE = "‡"
REJECTED = "§"
AVERAGED = "¶"
CLEAR = "*"


def headline_tables(comparison: ComparisonResults) -> list[TextTable]:
    """A table of verdicts for each of the `gains`, in their order. For a sweep, a grid for each comes first."""
    sweep, shown = comparison.sweep, gains(comparison)
    grids = [_grid(comparison, sweep, gain) for gain in shown] if sweep else []
    return grids + [(_time_table if gain.measure == TIME else _score_table)(comparison) for gain in shown]


def _score_table(comparison: ComparisonResults) -> TextTable:
    score, seeds, window = comparison.score, len(comparison.plan.seeds), comparison.window
    means = mean_column(comparison, score.name, f"{score.label}, {window.name()}")
    columns = [
        Column(means.title, lambda arm: f"{AVERAGED} {means.cell(arm)}" if arm.by_moving_average else means.cell(arm)),
        difference_column(score.name),
    ]
    has_global = not comparison.by_client and not any(map(is_gossip, comparison.runs))
    caption = score.label + (" at the ends of tasks" if window.tasks else " of the global model" if has_global else "")
    if seeds == 1:
        caption += ". One seed shows no spread, so nothing is claimed; --seeds 3 or more gives intervals."
    else:
        caption += f", as mean ± standard deviation over {seeds} seeds."
    if seeds > 1 and any(arm.difference() for arm in comparison.arms):
        unit = score.format.difference_unit
        caption += f" Differences from the baseline are{unit and f' in {unit},'} paired by seed, with "
        caption += f"{interval_words(comparison)}."
    return _with_verdicts(comparison, score.name, score.label, columns, caption + _score_notes(comparison))


def _time_table(comparison: ComparisonResults) -> TextTable:
    caption = (time_note(comparison) + untuned_note(comparison)).strip()
    return _with_verdicts(comparison, TIME, "Time to the target", time_columns(comparison), caption)


def _with_verdicts(
    comparison: ComparisonResults, measure: str, title: str, columns: list[Column], caption: str
) -> TextTable:
    """A row for each arm in each setting, with its tuned values, the `columns` and its verdict on `measure`."""
    verdicts = Column("Verdict", lambda arm: arm.verdict(measure) + (REJECTED if arm.rejected_replies else ""))
    columns = [_tuned_column(comparison), epsilon_column(comparison), *columns, verdicts]
    if any(arm.tuning.edges() for arm in comparison.arms):
        caption += f" {AT_EDGE} A tuned value lies at its grid's edge."
    if any(arm.rejected_replies for arm in comparison.arms):
        caption += f" {REJECTED} Some clients' replies were rejected, and left out of their rounds."
    return arm_table(comparison, title, columns, caption)


def _score_notes(comparison: ComparisonResults) -> str:
    notes = " Lower is better." if comparison.score.better == "lower" else ""
    notes += models_note(comparison) + untuned_note(comparison)
    if any(run.config.scores_training_set for run in comparison.runs):
        notes += f" Under random labels and on permuted text, {comparison.score.noun} is that of the training set."
    if any(arm.by_moving_average for arm in comparison.arms):
        notes += f" {AVERAGED} Judged by the moving average of the global model, in tuning, curves and targets too."
    return notes


def _tuned_column(comparison: ComparisonResults) -> Column:
    """Each arm's tuned values. Where one key was tuned, the heading names it."""
    keys = list({key for arm in comparison.arms if arm.tuning.chosen for key in arm.tuning.chosen.values})

    def cell(arm: ArmResult) -> str:
        if not (values := arm.tuning.chosen.values if arm.tuning.chosen else {}):
            return MISSING
        text = proper(show(values[keys[0]])) if len(keys) == 1 else in_words(describe(values))
        return text + AT_EDGE if arm.tuning.edges() else text

    return Column(f"Tuned {key_words(keys[0].removesuffix('.name'))}" if len(keys) == 1 else "Tuned", cell)


def _grid(comparison: ComparisonResults, sweep: Sweep, gain: Gain) -> TextTable:
    def text(arm: ArmResult) -> str:
        if (gained := gain.cell(arm)) != MISSING:
            return f"{CLEAR} {gained}" if arm.lead(gain.measure) else gained
        return "diverged" if arm.diverged and not arm.runs else gain.level(arm)

    lines = [(others, arms) for others, block in comparison.along(sweep).items() for arms in block]
    names = [
        f"{arms[0].name} {AVERAGED}" if any(a.by_moving_average for a in arms) else arms[0].name for _, arms in lines
    ]
    labels = [("Arm", names)]
    if any(sweep.rows):
        labels.insert(0, ("Setting", without_repeats([capitalised(others) for others, _ in lines])))
    rows = [[*(texts[row] for _, texts in labels), *map(text, arms)] for row, (_, arms) in enumerate(lines)]
    bold = frozenset(
        (row, column)
        for row, (_, arms) in enumerate(lines)
        for column, arm in enumerate(arms, start=len(labels))
        if arm.lead(gain.measure)
    )
    caption = _grid_caption(comparison, gain) + (f" {CLEAR} A clear difference." if bold else "")
    caption += partial_note(cell for row in rows for cell in row[len(labels) :])
    subject = "Time to the target" if gain.measure == TIME else comparison.score.label
    title = f"{subject} by {key_words(sweep.key) if sweep.key else 'setting'}"
    return TextTable(title, [*(name for name, _ in labels), *sweep.headings], rows, caption, len(labels), bold)


def _grid_caption(comparison: ComparisonResults, gain: Gain) -> str:
    score, seeds = comparison.score, len(comparison.plan.seeds)
    if gain.measure == TIME:
        return f"A figure with × is a speed-up, and any other is the arm's own time.{time_note(comparison)}"
    caption = f"{score.label}{in_unit(score.format.unit)}, in the {comparison.window.name()}"
    caption += f", as mean ± standard deviation over {seeds} seeds." if seeds > 1 else ", on one seed."
    if baseline := next((arm.baseline for arm in comparison.arms if arm.difference()), None):
        caption += f" A signed figure is the difference from {baseline.name}"
        caption += f", paired by seed, with {interval_words(comparison)}." if seeds > 1 else "."
    return caption + _score_notes(comparison)
