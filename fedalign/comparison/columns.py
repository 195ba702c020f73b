"""Columns with a row for each arm, and the table that they make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fedalign.comparison.results import ArmResult, Comparison
from fedalign.report.text import MISSING, Table
from fedalign.runs.metrics import METRICS, Metric

PARTIAL = "†"


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[ArmResult], str]


def arm_table(comparison: Comparison, title: str, columns: Sequence[Column], caption: str) -> Table:
    arms, sweep = comparison.arms, comparison.sweep
    if sweep:
        # Cells that diverged would fill a sweep's tables with rows of dashes.
        arms = [arm for arm in arms if any(column.cell(arm) != MISSING for column in columns)]
    cells = [(column.title, [column.cell(arm) for arm in arms]) for column in columns]
    cells = [(name, texts) for name, texts in cells if set(texts) != {MISSING}]
    caption += partial_note(text for _, texts in cells for text in texts)
    labels = [("Arm", [arm.row.arm for arm in arms])]
    if any(arm.row.group for arm in arms):
        groups = [sweep.values[arm.row.group] if sweep else arm.row.group for arm in arms]
        firsts = ["" if group == above else group for above, group in pairwise(["", *groups])]
        labels.insert(0, (sweep.key if sweep else "Setting", firsts))
    header, texts = zip(*labels, *cells, strict=True)
    return Table(title, list(header), [list(row) for row in zip(*texts, strict=True)], caption, len(labels))


def partial_note(cells: Iterable[str]) -> str:
    partial = any(text.endswith(PARTIAL) for text in cells)
    return f" {PARTIAL} Some seeds have no figure; the mean of the rest may flatter." * partial


def by_client_note(comparison: Comparison) -> str:
    averaged = any(arm.by_moving_average for arm in comparison.arms)
    return " Figures by client are those of the global model itself, never of its moving average." * averaged


def mean_column(metric: Metric | str, title: str = "", *, digits: int | None = None) -> Column:
    """The mean ± standard deviation over the seeds of a metric, or of the one so named, by default under its label."""
    shown = METRICS[metric] if isinstance(metric, str) else metric
    number = (shown.format if digits is None else replace(shown.format, digits=digits)).number

    def cell(arm: ArmResult) -> str:
        if (estimate := arm.estimate(shown.name)) is None:
            return MISSING
        spread = "" if estimate.sd is None else f" ± {number(estimate.sd, like=estimate.mean)}"
        return number(estimate.mean) + spread + PARTIAL * (estimate.count < len(arm.outcomes))

    return Column((title or shown.label) + " (%)" * shown.format.is_share, cell)


def difference_column(name: str) -> Column:
    """The paired difference from the baseline in the metric so named, with its interval."""
    number = METRICS[name].format.number

    def cell(arm: ArmResult) -> str:
        difference, estimate = arm.difference(name), arm.estimate(name)
        if difference is None or estimate is None:
            return MISSING
        mean = number(difference.mean, like=estimate.mean, signed=True)
        # A bound that rounds to zero keeps its sign, which says whether the interval holds zero.
        bounds = [value for value in (difference.low, difference.high) if value is not None]
        interval = [("-" if value < 0 else "+") + number(abs(value), like=estimate.mean) for value in bounds]
        return f"{mean} [{', '.join(interval)}]" if interval else mean

    return Column("Difference", cell)
