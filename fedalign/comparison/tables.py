"""A comparison as a few narrow tables of text, which the terminal, the page and each file format all show."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from fedalign.comparison.columns import (
    Column,
    arm_table,
    by_client_note,
    difference_column,
    epsilon_spent,
    interval_words,
    mean_column,
    partial_note,
    untuned_note,
)
from fedalign.comparison.results import MOVED_IN, ArmResult, ComparisonResults
from fedalign.report.series import by_round, final, last_row_with, moved_notes
from fedalign.report.text import TextTable, counted, describe, printable, show
from fedalign.runs.metrics import METRICS, SCORES, Metric, client_metrics
from fedalign.util.formats import MISSING, size

AT_EDGE = "‡"
REJECTED = "§"
AVERAGED = "¶"
_MOST_LAYERS = 12
# Uploads closer than this differ only by a few rejected replies, or by headers.
_LEAST_UPLOAD_RATIO = 1.1


def make_tables(comparison: ComparisonResults) -> list[TextTable]:
    """All the tables, without the columns that no run measured or the tables that would be empty."""
    course = _tasks if comparison.window.tasks else _cost
    scores = (_main_score, _other_scores, _text, _by_client, course, _uploads)
    builders = (*scores, _privacy, _fusion, _pairs, _alignment, _layers, _aligned, _lora, _diagnostics, _tuning)
    tables = [*sweep_tables(comparison), *(build(comparison) for build in builders)]
    return [table for table in tables if table.rows and len(table.header) > table.text_columns]


def sweep_tables(comparison: ComparisonResults) -> list[TextTable]:
    """For a sweep, its main score and units moved at a glance: a row for each arm and a column for each value."""
    if (sweep := comparison.sweep) is None:
        return []
    tables = []
    spread = ", as mean ± standard deviation over the seeds" if len(comparison.plan.seeds) > 1 else ""
    score = comparison.score
    for metric, when in (
        (score, f"in the {comparison.window.name()}"),
        (METRICS["units_moved"], "between clients in the last round"),
    ):
        if not any(metric.name in arm.values for arm in comparison.arms):
            continue
        figure, rows, caption = mean_column(metric).cell, [], f"In {metric.format.unit}, {when}{spread}."
        for label, cells in comparison.along(sweep).items():
            averaged = metric is score and any(cell.by_moving_average for cell in cells)
            texts = ["diverged" if cell.diverged and not cell.runs else figure(cell) for cell in cells]
            rows.append([f"{label} {AVERAGED}" if averaged else label, *texts])
        if metric is score and any(arm.by_moving_average for arm in comparison.arms):
            caption += f" {AVERAGED} Judged by its moving average."
        if metric is score:
            caption += by_client_note(comparison)
        caption += partial_note(text for row in rows for text in row[1:])
        tables.append(TextTable(f"{metric.label} by {sweep.key}", ["Arm", *sweep.values.values()], rows, caption))
    return tables


def _main_score(comparison: ComparisonResults) -> TextTable:
    score, seeds = comparison.score, len(comparison.plan.seeds)
    means = mean_column(score, f"{score.label}, {comparison.window.name()}")
    columns = [
        Column("Tuned", _tuned),
        _epsilon_column(comparison),
        Column(means.title, lambda arm: f"{AVERAGED} {means.cell(arm)}" if arm.by_moving_average else means.cell(arm)),
        difference_column(score.name),
        Column("Verdict", lambda arm: arm.verdict() + REJECTED if arm.rejected_replies else arm.verdict()),
    ]
    subject = "of the clients' models" if comparison.by_client else "of the global model"
    subject = f"{score.label} {'at the ends of tasks' if comparison.window.tasks else subject}"
    caption = (
        f"{subject}, as mean ± standard deviation over {seeds} seeds. Differences from the baseline are in "
        f"{score.format.difference_unit}, paired by seed, with {interval_words(comparison)}."
        if seeds > 1
        else f"{subject}. One seed shows no spread, so nothing is claimed; --seeds 3 or more gives intervals."
    )
    if score.better == "lower":
        caption += " Lower is better."
    caption += by_client_note(comparison) + untuned_note(comparison)
    if any(run.config.scores_training_set for arm in comparison.arms for run in arm.runs):
        caption += " Under random labels and on permuted text, accuracy is that of the training set."
    if any(arm.by_moving_average for arm in comparison.arms):
        caption += (
            f" {AVERAGED} Judged by the moving average of the global model (eval.ema): its {score.noun}, best round, "
            "curves, rounds to target and tuning score are that average's."
        )
    if any(arm.tuning.edges() for arm in comparison.arms):
        caption += f" {AT_EDGE} A tuned value lies at its grid's edge."
    if any(arm.rejected_replies for arm in comparison.arms):
        caption += f" {REJECTED} Some clients' replies were rejected, and left out of their rounds."
    return arm_table(comparison, score.label, columns, caption)


def _other_scores(comparison: ComparisonResults) -> TextTable:
    others = SCORES[comparison.score.name][1:]
    columns = [column for one in others for column in (mean_column(one), difference_column(one.name))]
    directions = " ".join(f"A {one.better} {one.label} is better." for one in others)
    title = " and ".join(one.label for one in others)
    return arm_table(comparison, title, columns, f"In the {comparison.window.name()}. {directions}")


def _text(comparison: ComparisonResults) -> TextTable:
    window = comparison.window
    columns = [
        mean_column("first_tasks_token_loss", f"Loss, {window.name('first')}"),
        mean_column("token_loss", f"Loss, {window.name()}"),
        difference_column("token_loss"),
        mean_column("perplexity"),
    ]
    caption = f"The mean loss of a predicted token, and the perplexity in the {window.name()}. Lower is better."
    return arm_table(comparison, "Text", columns, caption)


def _by_client(comparison: ComparisonResults) -> TextTable:
    score = comparison.score
    mean, worst, tail, spread = client_metrics(score)
    # Where the mean is the main score, the first table has it.
    columns = [
        *([] if comparison.by_client else [mean_column(mean), difference_column(mean.name)]),
        mean_column(worst),
        mean_column(tail),
        mean_column(spread, "Spread"),
        mean_column(f"global_{score.name}"),
    ]
    caption = (
        f"Each client's {score.noun} on its own test examples, in the {comparison.window.name()}. Every client "
        "counts the same. Spread is the standard deviation between clients, and ± that between seeds."
    )
    if any(f"global_{score.name}" in arm.values for arm in comparison.arms):
        caption += " The global model, where an arm has one, is scored on the whole test set."
    return arm_table(comparison, f"{score.label} by client", columns, caption)


def _tuned(arm: ArmResult) -> str:
    values = describe(arm.tuning.chosen.values if arm.tuning.chosen else {})
    return values + AT_EDGE if arm.tuning.edges() else values or MISSING


def _cost(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column(f"best_{comparison.score.name}"),
        Column("Target", lambda arm: comparison.score.format.text(arm.target)),
        Column(METRICS["rounds_to_target"].label, _rounds_to_target),
        *_spending(),
    ]
    caption = "The best round is picked on the test set, so it flatters. Time depends on what shared the machine."
    return arm_table(comparison, "Speed and cost", columns, caption)


def _tasks(comparison: ComparisonResults) -> TextTable:
    score, window = comparison.score, comparison.window
    columns = [
        mean_column(f"first_tasks_{score.name}", window.name("first").capitalize()),
        mean_column(score, window.name().capitalize()),
        mean_column(f"earlier_tasks_{score.name}", "Earlier tasks"),
        mean_column("dead_share"),
        *_spending(),
    ]
    change, worse = ("fall", "lower") if score.better == "higher" else ("rise", "higher")
    caption = (
        f"A {change} from the first tasks to the last is lost plasticity. Earlier tasks is the {score.noun} on those "
        f"just before the current one, over the {window.name()}: the {worse}, the more is forgotten."
    )
    return arm_table(comparison, "Tasks", columns, caption)


def _uploads(comparison: ComparisonResults) -> TextTable:
    """Empty unless the arms upload different amounts."""

    def total(arm: ArmResult) -> str:
        return size(uploaded(arm)) if arm.runs else MISSING

    def smaller(arm: ArmResult) -> str:
        own, baseline = uploaded(arm), uploaded(arm.baseline or arm)
        return f"{baseline / own:,.1f}" if own and baseline else MISSING

    score = comparison.score
    difference = Column(f"{score.label} difference", difference_column(score.name).cell)
    columns = [Column("Uploaded", total), Column("Times smaller", smaller), difference]
    caption = "What all clients sent up in one run, as the mean over the seeds, and against the baseline's."
    differ = any(map(uploads_differ, comparison.groups().values()))
    return arm_table(comparison, "Uploads", columns if differ else [], caption)


def uploaded(arm: ArmResult) -> float:
    """The bytes that all clients sent up in one run, as the mean over the seeds."""
    return fmean(sum(by_round(run, "bytes_up").values()) for run in arm.runs) if arm.runs else 0.0


def uploads_differ(arms: Sequence[ArmResult]) -> bool:
    totals = [total for total in map(uploaded, arms) if total]
    return bool(totals) and max(totals) > _LEAST_UPLOAD_RATIO * min(totals)


def _epsilon_column(comparison: ComparisonResults) -> Column:
    """Each arm's ε after its last round. Beside a private arm, an arm without privacy has ∞."""
    is_compared = any(map(epsilon_spent, comparison.arms))
    return Column("ε", lambda arm: epsilon_spent(arm) or ("∞" if is_compared and arm.runs else MISSING))


def _privacy(comparison: ComparisonResults) -> TextTable:
    def noise(arm: ArmResult) -> str:
        return show(final(arm.runs[0], "noise_multiplier")) if epsilon_spent(arm) else MISSING

    columns = [
        _epsilon_column(comparison),
        Column("δ", lambda arm: f"{arm.runs[0].config.privacy.delta:g}" if epsilon_spent(arm) else MISSING),
        Column("Noise multiplier", noise),
        mean_column("clip"),
        mean_column("clipped"),
    ]
    caption = (
        "In the last round. ε bounds what one run's global models reveal of any one client; tuning, and the runs "
        "of other seeds, are not counted in it."
    )
    return arm_table(comparison, "Privacy", columns, caption)


def _fusion(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column("fusion_loss_barrier", "Loss barrier"),
        mean_column("calibrated_fusion_loss_barrier", "Calibrated"),
        mean_column("fusion_accuracy_barrier", "Accuracy barrier"),
        mean_column("client_accuracy"),
        mean_column("client_loss"),
        mean_column("client_distance", digits=2),
    ]
    score = "accuracy" if comparison.score.format.is_share else "loss"
    caption = (
        "In the last round. A negative barrier means that the averaged model beats its clients. Worse clients also "
        f"make it more negative, so read it with their {score} and their distance from the global model."
    )
    if any("calibrated_fusion_loss_barrier" in arm.values for arm in comparison.arms):
        caption += " Calibrated is the loss barrier without each model's class bias and overconfidence."
    return arm_table(comparison, "Fusion barrier", columns, caption)


def _pairs(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column("pair_loss_barrier", "Loss barrier"),
        difference_column("pair_loss_barrier"),
        mean_column("pair_midpoint_loss_gap"),
        mean_column("pair_end_accuracy"),
        mean_column("pair_midpoint_accuracy"),
    ]
    caption = "In the last round, on the line between two clients. A barrier is never negative; the gap is signed."
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for arm in comparison.arms for run in arm.runs]
    if any(barrier.get("batchnorm") == "re-estimated" for barrier in barriers):
        caption += " BatchNorm statistics are re-estimated at every point."
    return arm_table(comparison, "Barrier between pairs of clients", columns, caption)


def _alignment(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column("units_moved"),
        mean_column("calibrated_loss_barrier"),
        difference_column("calibrated_loss_barrier"),
        mean_column("calibrated_midpoint_loss_gap"),
    ]
    runs = [run for arm in comparison.arms for run in arm.runs]
    caption = (
        "The same pairs. Units moved is the share of hidden units that weight matching moves: zero means aligned. "
    )
    if any("calibrated_loss_barrier" in arm.values for arm in comparison.arms):
        caption += (
            "Calibration fits a temperature and class biases at every point, which takes out what label skew adds. "
        )
    caption += moved_notes(runs)
    return arm_table(comparison, "Alignment between pairs of clients", columns, caption.strip())


def _layers(comparison: ComparisonResults) -> TextTable:
    """Empty if no unit moved anywhere."""
    moved = any(any(arm.values.get("units_moved", [])) for arm in comparison.arms)
    names = list(dict.fromkeys(name for arm in comparison.arms for name in arm.values if name.startswith(MOVED_IN)))
    cells = {name: mean_column(replace(METRICS["units_moved"], name=name)).cell for name in names if moved}
    columns = [Column(printable(name.removeprefix(MOVED_IN)), cell) for name, cell in cells.items()]
    caption = "In % of each layer's units."
    if len(columns) > _MOST_LAYERS:
        caption += f" These are the first {_MOST_LAYERS} layers; table.csv has all {len(columns)}."
    return arm_table(comparison, "Units moved by layer", columns[:_MOST_LAYERS], caption)


def _aligned(comparison: ComparisonResults) -> TextTable:
    columns = [
        mean_column("aligned_loss_barrier", "Loss barrier"),
        difference_column("aligned_loss_barrier"),
        mean_column("aligned_midpoint_accuracy", "Midpoint accuracy"),
        mean_column("aligned_sweeps"),
    ]
    caption = "The same pairs after matching their neurons. Fewer sweeps mean that they were nearer to aligned."
    return arm_table(comparison, "Barrier after alignment", columns, caption)


def _lora(comparison: ComparisonResults) -> TextTable:
    caption = "The adapters' distance from the clients' mean product, over the round's change. The mean of all rounds."
    return arm_table(comparison, "Averaging adapters", [mean_column("lora_error")], caption)


def _diagnostics(comparison: ComparisonResults) -> TextTable:
    columns = [
        *([] if comparison.window.tasks else [mean_column("dead_share")]),
        mean_column("dormant_share"),
        mean_column("feature_rank"),
        mean_column("curvature_rank"),
        mean_column("fisher_rank"),
        mean_column("units_reset"),
    ]
    return arm_table(comparison, "Diagnostics", columns, "As last measured. Units reset are summed over the run.")


def _tuning(comparison: ComparisonResults) -> TextTable:
    rows = [
        [
            arm.row.label if trial is arm.tuning.trials[0] else "",
            describe(trial.candidate.values),
            trial.status if trial.score is None else comparison.score.format.text(trial.score, fine=True),
            "chosen" if trial.candidate is arm.tuning.chosen else "",
        ]
        for arm in comparison.arms
        for trial in arm.tuning.trials
    ]
    judged_by = "; ".join(dict.fromkeys(arm.tuning.judged_by for arm in comparison.arms if arm.tuning.judged_by))
    judged_by = judged_by or f"validation {comparison.score.noun}"
    caption = (
        f"Scored by {judged_by}, on {counted(len(comparison.plan.tune_seeds), 'seed')} "
        "that the other tables do not use. The test set plays no part."
    )
    if rounds := comparison.plan.tune_rounds:
        caption += f" Each tuning run had {counted(rounds, 'round')}; a longer run may favour other values."
    return TextTable("Tuning", ["Arm", "Candidate", "Score", "Choice"], rows, caption, text_columns=2)


def _spending() -> list[Column]:
    def column(metric: Metric) -> Column:
        return Column(
            metric.label, lambda arm: metric.format.text(one.mean if (one := arm.estimate(metric.name)) else None)
        )

    return [column(METRICS["bytes_sent"]), column(METRICS["seconds"])]


def _rounds_to_target(arm: ArmResult) -> str:
    if arm.target is None or not arm.runs:
        return MISSING
    if (estimate := arm.estimate("rounds_to_target")) is None:
        return "not reached"
    reached = f" ({estimate.count} of {len(arm.outcomes)} seeds)" if estimate.count < len(arm.outcomes) else ""
    figures = [estimate.mean] if estimate.sd is None else [estimate.mean, estimate.sd]
    return " ± ".join(f"{figure:.1f}".removesuffix(".0") for figure in figures) + reached
