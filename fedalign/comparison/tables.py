"""A comparison as a few narrow tables of text, which the terminal, the page and each file format all show."""

from fedalign.comparison.columns import PARTIAL as PARTIAL
from fedalign.comparison.columns import (
    Column,
    arm_table,
    by_client_note,
    difference_column,
    number_column,
    partial_note,
    share_column,
)
from fedalign.comparison.measures import MOVED_IN
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.report.series import last_row_with, moved_notes
from fedalign.report.text import MISSING, Table, counted, describe, duration, percent, printable, size

AT_EDGE = "‡"
REJECTED = "§"
AVERAGED = "¶"
_MOST_LAYERS = 12
_MANY_ARMS = 5


def make_tables(comparison: Comparison) -> list[Table]:
    """Columns that no run measured are left out, and so are tables with none."""
    course = _tasks if comparison.window.tasks else _cost
    scores = (_accuracy, _text, _by_client, course)
    builders = (*scores, _fusion, _pairs, _alignment, _layers, _aligned, _diagnostics, _tuning)
    tables = [*sweep_tables(comparison), *(build(comparison) for build in builders)]
    return [table for table in tables if table.rows and len(table.header) > table.text_columns]


def sweep_tables(comparison: Comparison) -> list[Table]:
    """For a sweep, its accuracy and units moved at a glance: a row for each arm and a column for each value."""
    if (sweep := comparison.sweep) is None:
        return []
    tables = []
    spread = ", as mean ± standard deviation over the seeds" * (len(comparison.plan.seeds) > 1)
    for title, name, when in (
        ("Accuracy", "accuracy", f"in the {comparison.window.name()}"),
        ("Units moved", "units_moved", "between clients in the last round"),
    ):
        if not any(name in arm.values for arm in comparison.arms):
            continue
        figure, rows, caption = share_column(title, name).cell, [], f"In %, {when}{spread}."
        for label, cells in comparison.along(sweep).items():
            averaged = name == "accuracy" and any(cell.by_moving_average for cell in cells)
            texts = ["diverged" if cell.diverged and not cell.runs else figure(cell) for cell in cells]
            rows.append([label + f" {AVERAGED}" * averaged, *texts])
        if name == "accuracy" and any(arm.by_moving_average for arm in comparison.arms):
            caption += f" {AVERAGED} Judged by its moving average."
        caption += partial_note(text for row in rows for text in row[1:])
        tables.append(Table(f"{title} by {sweep.key}", ["Arm", *sweep.values.values()], rows, caption))
    return tables


def _accuracy(comparison: Comparison) -> Table:
    seeds, accuracy = len(comparison.plan.seeds), share_column(f"Accuracy, {comparison.window.name()}", "accuracy")
    columns = [
        Column("Tuned", _tuned),
        Column(accuracy.title, lambda arm: f"{AVERAGED} " * arm.by_moving_average + accuracy.cell(arm)),
        difference_column("Difference", "accuracy", scale=100, digits=1),
        _holm_column("accuracy"),
        Column("Verdict", lambda arm: arm.verdict() + REJECTED * bool(arm.rejected_replies)),
    ]
    subject = "Accuracy at the ends of tasks" if comparison.window.tasks else "Accuracy of the global model"
    caption = (
        f"{subject}, as mean ± standard deviation over {seeds} seeds. Differences from the baseline are in points, "
        "paired by seed, with 95% t-intervals."
        if seeds > 1
        else f"{subject}. One seed shows no spread, so nothing is claimed; --seeds 3 or more gives intervals."
    )
    if tested := sum("accuracy" in arm.holm for arm in comparison.arms):
        caption += f" Verdicts, but not intervals, are corrected by Holm's method for {counted(tested, 'comparison')}."
    elif seeds > 1 and sum(arm.baseline is not None for arm in comparison.arms) >= _MANY_ARMS:
        caption += " Among this many, a difference may look clear by chance; --holm corrects the verdicts for that."
    if any(arm.keeps_local for arm in comparison.arms):
        caption += " Where clients keep layers, the global model has their weighted mean, which no client uses."
    if any(run.config.scores_training_set for arm in comparison.arms for run in arm.runs):
        caption += " Under random labels and on permuted text, accuracy is that of the training set."
    if any(arm.by_moving_average for arm in comparison.arms):
        caption += (
            f" {AVERAGED} Judged by the moving average of the global model (eval.ema): its accuracy, best round, "
            "curves, rounds to target and tuning score are that average's."
        )
    if any(arm.tuning.edges() for arm in comparison.arms):
        caption += f" {AT_EDGE} A tuned value lies at its grid's edge."
    if any(arm.rejected_replies for arm in comparison.arms):
        caption += f" {REJECTED} Some clients' replies were rejected, and left out of their rounds."
    return arm_table(comparison, "Accuracy", columns, caption)


def _text(comparison: Comparison) -> Table:
    window = comparison.window
    columns = [
        number_column(f"Loss, {window.name('first')}", "first_tasks_token_loss"),
        number_column(f"Loss, {window.name()}", "token_loss"),
        difference_column("Difference", "token_loss", scale=1, digits=3),
        number_column("Perplexity", "perplexity", digits=2),
    ]
    caption = f"The mean loss of a predicted token, and the perplexity in the {window.name()}. Lower is better."
    return arm_table(comparison, "Text", columns, caption)


def _by_client(comparison: Comparison) -> Table:
    name = "by_client_mean"
    columns = [
        share_column("Mean", name),
        difference_column("Difference", name, scale=100, digits=1),
        _holm_column(name),
        Column("Verdict", lambda arm: arm.verdict(name) if name in arm.values else MISSING),
        share_column("Worst", "by_client_worst"),
        share_column("10th percentile", "by_client_p10"),
        share_column("Spread", "by_client_std"),
    ]
    caption = (
        f"Each client's accuracy on its own test examples, in the {comparison.window.name()}. Every client counts "
        "the same. Spread is the standard deviation between clients, and ± that between seeds."
    )
    return arm_table(comparison, "Accuracy by client", columns, caption + by_client_note(comparison))


def _holm_column(name: str) -> Column:
    return Column("Holm p", lambda arm: f"{arm.holm[name]:.2g}" if name in arm.holm else MISSING)


def _tuned(arm: ArmResult) -> str:
    values = describe(arm.tuning.chosen.values if arm.tuning.chosen else {})
    return (values or MISSING) + AT_EDGE * bool(arm.tuning.edges())


def _cost(comparison: Comparison) -> Table:
    columns = [
        share_column("Accuracy, best round", "best_accuracy"),
        Column("Target", lambda arm: percent(arm.target)),
        Column("Rounds to target", _rounds_to_target),
        *_spending(),
    ]
    caption = "The best round is picked on the test set, so it flatters. Time depends on what shared the machine."
    return arm_table(comparison, "Speed and cost", columns, caption)


def _tasks(comparison: Comparison) -> Table:
    columns = [
        share_column(comparison.window.name("first").capitalize(), "first_tasks_accuracy"),
        share_column(comparison.window.name().capitalize(), "accuracy"),
        share_column("Earlier tasks", "earlier_tasks_accuracy"),
        share_column("Dead units", "dead_share"),
        *_spending(),
    ]
    caption = (
        "A fall from the first tasks to the last is lost plasticity. Earlier tasks is the accuracy on those just "
        f"before the current one, over the {comparison.window.name()}: the lower, the more is forgotten."
    )
    return arm_table(comparison, "Tasks", columns, caption)


def _fusion(comparison: Comparison) -> Table:
    columns = [
        number_column("Loss barrier", "fusion_loss_barrier"),
        number_column("Calibrated", "calibrated_fusion_loss_barrier"),
        share_column("Accuracy barrier", "fusion_accuracy_barrier"),
        share_column("Local models' accuracy", "client_accuracy"),
        number_column("Clients' distance", "client_distance", digits=2),
    ]
    caption = (
        "In the last round. A negative barrier means that the averaged model beats its clients. Worse clients also "
        "make it more negative, so read it with their accuracy and their distance from the global model."
    )
    if any("calibrated_fusion_loss_barrier" in arm.values for arm in comparison.arms):
        caption += " Calibrated is the loss barrier without each model's class bias and overconfidence."
    return arm_table(comparison, "Fusion barrier", columns, caption)


def _pairs(comparison: Comparison) -> Table:
    columns = [
        number_column("Loss barrier", "pair_loss_barrier"),
        difference_column("Difference", "pair_loss_barrier", scale=1, digits=3),
        number_column("Midpoint loss gap", "pair_midpoint_loss_gap"),
        share_column("End accuracy", "pair_end_accuracy"),
        share_column("Midpoint accuracy", "pair_midpoint_accuracy"),
    ]
    caption = "In the last round, on the line between two clients. A barrier is never negative; the gap is signed."
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for arm in comparison.arms for run in arm.runs]
    if any(barrier.get("batchnorm") == "re-estimated" for barrier in barriers):
        caption += " BatchNorm statistics are re-estimated at every point."
    return arm_table(comparison, "Barrier between pairs of clients", columns, caption)


def _alignment(comparison: Comparison) -> Table:
    columns = [
        share_column("Units moved", "units_moved"),
        number_column("Calibrated loss barrier", "calibrated_loss_barrier"),
        difference_column("Difference", "calibrated_loss_barrier", scale=1, digits=3),
        number_column("Calibrated midpoint gap", "calibrated_midpoint_loss_gap"),
    ]
    caption = (
        "The same pairs. Units moved is the share of hidden units that weight matching moves: zero means aligned. "
        "Calibration fits a temperature and class biases at every point, which takes out what label skew adds. "
        + moved_notes([run for arm in comparison.arms for run in arm.runs])
    )
    return arm_table(comparison, "Alignment between pairs of clients", columns, caption.strip())


def _layers(comparison: Comparison) -> Table:
    """Left out if no unit moved anywhere."""
    moved = any(any(arm.values.get("units_moved", [])) for arm in comparison.arms)
    names = list(dict.fromkeys(name for arm in comparison.arms for name in arm.values if name.startswith(MOVED_IN)))
    columns = [
        number_column(printable(name.removeprefix(MOVED_IN)), name, digits=1, scale=100) for name in names if moved
    ]
    caption = "In % of each layer's units."
    if len(columns) > _MOST_LAYERS:
        caption += f" These are the first {_MOST_LAYERS} layers; table.csv has all {len(columns)}."
    return arm_table(comparison, "Units moved by layer", columns[:_MOST_LAYERS], caption)


def _aligned(comparison: Comparison) -> Table:
    columns = [
        number_column("Loss barrier", "aligned_loss_barrier"),
        difference_column("Difference", "aligned_loss_barrier", scale=1, digits=3),
        share_column("Midpoint accuracy", "aligned_midpoint_accuracy"),
        number_column("Sweeps", "aligned_sweeps", digits=1),
    ]
    caption = "The same pairs after matching their neurons. Fewer sweeps mean that they were nearer to aligned."
    return arm_table(comparison, "Barrier after alignment", columns, caption)


def _diagnostics(comparison: Comparison) -> Table:
    columns = [
        *([] if comparison.window.tasks else [share_column("Dead units", "dead_share")]),
        share_column("Dormant units", "dormant_share"),
        number_column("Feature rank", "feature_rank", digits=0),
        number_column("Curvature rank", "curvature_rank", digits=0),
        number_column("Fisher rank", "fisher_rank", digits=0),
        number_column("Units reset", "units_reset", digits=0),
    ]
    return arm_table(comparison, "Diagnostics", columns, "As last measured. Units reset are summed over the run.")


def _tuning(comparison: Comparison) -> Table:
    rows = [
        [
            arm.row.label if trial is arm.tuning.trials[0] else "",
            describe(trial.candidate.values),
            trial.status if trial.score is None else percent(trial.score, 2),
            "chosen" if trial.candidate is arm.tuning.chosen else "",
        ]
        for arm in comparison.arms
        for trial in arm.tuning.trials
    ]
    judged_by = "; ".join(dict.fromkeys(arm.tuning.judged_by for arm in comparison.arms if arm.tuning.judged_by))
    caption = (
        f"Scored by {judged_by or 'validation accuracy'}, on {counted(len(comparison.plan.tune_seeds), 'seed')} "
        "that the other tables do not use. The test set plays no part."
    )
    return Table("Tuning", ["Arm", "Candidate", "Score", "Choice"], rows, caption, text_columns=2)


def _spending() -> list[Column]:
    def mean(arm: ArmResult, name: str) -> float | None:
        return estimate.mean if (estimate := arm.estimate(name)) else None

    return [
        Column("Sent", lambda arm: size(mean(arm, "bytes_sent"))),
        Column("Time", lambda arm: duration(mean(arm, "seconds"))),
    ]


def _rounds_to_target(arm: ArmResult) -> str:
    if arm.target is None or not arm.runs:
        return MISSING
    if (estimate := arm.estimate("rounds_to_target")) is None:
        return "not reached"
    reached = f" ({estimate.count} of {len(arm.outcomes)} seeds)" if estimate.count < len(arm.outcomes) else ""
    figures = [estimate.mean] if estimate.sd is None else [estimate.mean, estimate.sd]
    return " ± ".join(f"{figure:.1f}".removesuffix(".0") for figure in figures) + reached
