"""A comparison as a few narrow tables of text, which the terminal, the page and each file format all show."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedalign.comparison.measures import MOVED_IN
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.comparison.statistics import Difference
from fedalign.report.series import last_row_with, moved_notes
from fedalign.report.text import MISSING, Table, counted, decimal, describe, duration, percent, printable, size

PARTIAL = "†"
AT_EDGE = "‡"
REJECTED = "§"
AVERAGED = "¶"
_MOST_LAYERS = 12


@dataclass(frozen=True)
class _Column:
    title: str
    cell: Callable[[ArmResult], str]


def make_tables(comparison: Comparison) -> list[Table]:
    """Columns that no run measured are left out, and so are tables with none."""
    course = _tasks if comparison.window.tasks else _cost
    builders = (_accuracy, course, _fusion, _pairs, _alignment, _layers, _aligned, _diagnostics, _tuning)
    tables = [*sweep_tables(comparison), *(build(comparison) for build in builders)]
    return [table for table in tables if table.rows and len(table.header) > table.text_columns]


def sweep_tables(comparison: Comparison) -> list[Table]:
    """For a sweep, its accuracy and units moved at a glance: a row for each arm and a column for each value."""
    if (sweep := comparison.sweep) is None:
        return []
    tables = []
    spread = ", as mean ± standard deviation over the seeds" * (len(comparison.plan.seeds) > 1)
    for title, name, when in (
        ("Accuracy", "accuracy", f"over the {comparison.window.name()}"),
        ("Units moved", "units_moved", "between clients in the last round"),
    ):
        if not any(name in arm.values for arm in comparison.arms):
            continue
        figure, rows, caption = _share(title, name).cell, [], f"In %, {when}{spread}."
        for label, cells in comparison.along(sweep).items():
            averaged = name == "accuracy" and any(cell.by_moving_average for cell in cells)
            texts = ["diverged" if cell.diverged and not cell.runs else figure(cell) for cell in cells]
            rows.append([label + f" {AVERAGED}" * averaged, *texts])
        if name == "accuracy" and any(arm.by_moving_average for arm in comparison.arms):
            caption += f" {AVERAGED} Judged by its moving average."
        caption += _partial_note(text for row in rows for text in row[1:])
        tables.append(Table(f"{title} by {sweep.key}", ["Arm", *sweep.values.values()], rows, caption))
    return tables


def _accuracy(comparison: Comparison) -> Table:
    seeds, accuracy = len(comparison.plan.seeds), _share(f"Accuracy, {comparison.window.name()}", "accuracy")
    columns = [
        _Column("Tuned", _tuned),
        _Column(accuracy.title, lambda arm: f"{AVERAGED} " * arm.by_moving_average + accuracy.cell(arm)),
        _difference("Difference", "accuracy", scale=100, digits=1),
        _Column("Verdict", lambda arm: arm.verdict() + REJECTED * bool(arm.rejected_replies)),
    ]
    subject = "Accuracy at the ends of tasks" if comparison.window.tasks else "Accuracy of the global model"
    caption = (
        f"{subject}, as mean ± standard deviation over {seeds} seeds. Differences from the baseline are in points, "
        "paired by seed, with 95% t-intervals."
        if seeds > 1
        else f"{subject}. One seed shows no spread, so nothing is claimed; --seeds 3 or more gives intervals."
    )
    if any(run.config.stream.name == "random-label" for arm in comparison.arms for run in arm.runs):
        caption += " Under random labels, accuracy is that of the training set."
    if any(arm.by_moving_average for arm in comparison.arms):
        caption += (
            f" {AVERAGED} Judged by the moving average of the global model (eval.ema): its accuracy, best round, "
            "curves, rounds to target and tuning score are that average's."
        )
    if any(arm.tuning.edges() for arm in comparison.arms):
        caption += f" {AT_EDGE} A tuned value lies at its grid's edge."
    if any(arm.rejected_replies for arm in comparison.arms):
        caption += f" {REJECTED} Some clients' replies were rejected, and left out of their rounds."
    return _table(comparison, "Accuracy", columns, caption)


def _tuned(arm: ArmResult) -> str:
    values = describe(arm.tuning.chosen.values if arm.tuning.chosen else {})
    return (values or MISSING) + AT_EDGE * bool(arm.tuning.edges())


def _cost(comparison: Comparison) -> Table:
    columns = [
        _share("Accuracy, best round", "best_accuracy"),
        _Column("Target", lambda arm: percent(arm.target)),
        _Column("Rounds to target", _rounds_to_target),
        *_spending(),
    ]
    caption = "The best round is picked on the test set, so it flatters. Time depends on what shared the machine."
    return _table(comparison, "Speed and cost", columns, caption)


def _tasks(comparison: Comparison) -> Table:
    columns = [
        _share(comparison.window.name("first").capitalize(), "first_tasks_accuracy"),
        _share(comparison.window.name().capitalize(), "accuracy"),
        _share("Earlier tasks", "earlier_tasks_accuracy"),
        _share("Dead units", "dead_share"),
        *_spending(),
    ]
    caption = (
        "A fall from the first tasks to the last is lost plasticity. Earlier tasks is the accuracy on those just "
        f"before the current one, over the {comparison.window.name()}: the lower, the more is forgotten."
    )
    return _table(comparison, "Tasks", columns, caption)


def _fusion(comparison: Comparison) -> Table:
    columns = [
        _number("Loss barrier", "fusion_loss_barrier"),
        _number("Calibrated", "calibrated_fusion_loss_barrier"),
        _share("Accuracy barrier", "fusion_accuracy_barrier"),
        _share("Clients' accuracy", "client_accuracy"),
        _number("Clients' distance", "client_distance", digits=2),
    ]
    caption = (
        "In the last round. A negative barrier means that the averaged model beats its clients. Worse clients also "
        "make it more negative, so read it with their accuracy and their distance from the global model."
    )
    if any("calibrated_fusion_loss_barrier" in arm.values for arm in comparison.arms):
        caption += " Calibrated is the loss barrier without each model's class bias and overconfidence."
    return _table(comparison, "Fusion barrier", columns, caption)


def _pairs(comparison: Comparison) -> Table:
    columns = [
        _number("Loss barrier", "pair_loss_barrier"),
        _difference("Difference", "pair_loss_barrier", scale=1, digits=3),
        _number("Midpoint loss gap", "pair_midpoint_loss_gap"),
        _share("End accuracy", "pair_end_accuracy"),
        _share("Midpoint accuracy", "pair_midpoint_accuracy"),
    ]
    caption = "In the last round, on the line between two clients. A barrier is never negative; the gap is signed."
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for arm in comparison.arms for run in arm.runs]
    if any(barrier.get("batchnorm") == "re-estimated" for barrier in barriers):
        caption += " BatchNorm statistics are re-estimated at every point."
    return _table(comparison, "Barrier between pairs of clients", columns, caption)


def _alignment(comparison: Comparison) -> Table:
    columns = [
        _share("Units moved", "units_moved"),
        _number("Calibrated loss barrier", "calibrated_loss_barrier"),
        _difference("Difference", "calibrated_loss_barrier", scale=1, digits=3),
        _number("Calibrated midpoint gap", "calibrated_midpoint_loss_gap"),
    ]
    caption = (
        "The same pairs. Units moved is the share of hidden units that weight matching moves: zero means aligned. "
        "Calibration fits a temperature and class biases at every point, which takes out what label skew adds. "
        + moved_notes([run for arm in comparison.arms for run in arm.runs])
    )
    return _table(comparison, "Alignment between pairs of clients", columns, caption.strip())


def _layers(comparison: Comparison) -> Table:
    """Left out if no unit moved anywhere."""
    moved = any(any(arm.values.get("units_moved", [])) for arm in comparison.arms)
    names = list(dict.fromkeys(name for arm in comparison.arms for name in arm.values if name.startswith(MOVED_IN)))
    columns = [_number(printable(name.removeprefix(MOVED_IN)), name, digits=1, scale=100) for name in names if moved]
    caption = "In % of each layer's units."
    if len(columns) > _MOST_LAYERS:
        caption += f" These are the first {_MOST_LAYERS} layers; table.csv has all {len(columns)}."
    return _table(comparison, "Units moved by layer", columns[:_MOST_LAYERS], caption)


def _aligned(comparison: Comparison) -> Table:
    columns = [
        _number("Loss barrier", "aligned_loss_barrier"),
        _difference("Difference", "aligned_loss_barrier", scale=1, digits=3),
        _share("Midpoint accuracy", "aligned_midpoint_accuracy"),
        _number("Sweeps", "aligned_sweeps", digits=1),
    ]
    caption = "The same pairs after matching their neurons. Fewer sweeps mean that they were nearer to aligned."
    return _table(comparison, "Barrier after alignment", columns, caption)


def _diagnostics(comparison: Comparison) -> Table:
    columns = [
        *([] if comparison.window.tasks else [_share("Dead units", "dead_share")]),
        _share("Dormant units", "dormant_share"),
        _number("Feature rank", "feature_rank", digits=0),
        _number("Curvature rank", "curvature_rank", digits=0),
        _number("Fisher rank", "fisher_rank", digits=0),
        _number("Units reset", "units_reset", digits=0),
    ]
    return _table(comparison, "Diagnostics", columns, "As last measured. Units reset are summed over the run.")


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


def _table(comparison: Comparison, title: str, columns: Sequence[_Column], caption: str) -> Table:
    arms, sweep = comparison.arms, comparison.sweep
    if sweep:
        # Cells that diverged would fill a sweep's tables with rows of dashes.
        arms = [arm for arm in arms if any(column.cell(arm) != MISSING for column in columns)]
    cells = [(column.title, [column.cell(arm) for arm in arms]) for column in columns]
    cells = [(name, texts) for name, texts in cells if set(texts) != {MISSING}]
    caption += _partial_note(text for _, texts in cells for text in texts)
    labels = [("Arm", [arm.row.arm for arm in arms])]
    if any(arm.row.group for arm in arms):
        groups = [sweep.values[arm.row.group] if sweep else arm.row.group for arm in arms]
        firsts = ["" if group == above else group for above, group in pairwise(["", *groups])]
        labels.insert(0, (sweep.key if sweep else "Setting", firsts))
    header, texts = zip(*labels, *cells, strict=True)
    return Table(title, list(header), [list(row) for row in zip(*texts, strict=True)], caption, len(labels))


def _partial_note(cells: Iterable[str]) -> str:
    partial = any(text.endswith(PARTIAL) for text in cells)
    return f" {PARTIAL} Some seeds have no figure; the mean of the rest may flatter." * partial


def _number(title: str, name: str, *, digits: int = 3, scale: int = 1) -> _Column:
    def cell(arm: ArmResult) -> str:
        if (estimate := arm.estimate(name)) is None:
            return MISSING
        spread = "" if estimate.sd is None else f" ± {decimal(scale * estimate.sd, digits)}"
        return decimal(scale * estimate.mean, digits) + spread + PARTIAL * (estimate.count < len(arm.outcomes))

    return _Column(title, cell)


def _share(title: str, name: str) -> _Column:
    return _number(f"{title} (%)", name, digits=1, scale=100)


def _difference(title: str, name: str, *, scale: int, digits: int) -> _Column:
    def bound(value: float) -> str:
        # A bound that rounds to zero keeps its sign, which says whether the interval holds zero.
        return ("-" if value < 0 else "+") + decimal(abs(value), digits)

    def text(difference: Difference | None) -> str:
        if difference is None:
            return MISSING
        mean = decimal(scale * difference.mean, digits, signed=True)
        interval = [bound(scale * value) for value in (difference.low, difference.high) if value is not None]
        return f"{mean} [{', '.join(interval)}]" if interval else mean

    return _Column(title, lambda arm: text(arm.difference(name)))


def _spending() -> list[_Column]:
    def mean(arm: ArmResult, name: str) -> float | None:
        return estimate.mean if (estimate := arm.estimate(name)) else None

    return [
        _Column("Sent", lambda arm: size(mean(arm, "bytes_sent"))),
        _Column("Time", lambda arm: duration(mean(arm, "seconds"))),
    ]


def _rounds_to_target(arm: ArmResult) -> str:
    if arm.target is None or not arm.runs:
        return MISSING
    if (estimate := arm.estimate("rounds_to_target")) is None:
        return "not reached"
    reached = f" ({estimate.count} of {len(arm.outcomes)} seeds)" if estimate.count < len(arm.outcomes) else ""
    return f"{estimate.mean:.1f}".removesuffix(".0") + reached
