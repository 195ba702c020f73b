"""Columns of figures with a row for each arm, and the table that they make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedalign.comparison.results import ArmResult, Comparison
from fedalign.comparison.statistics import Difference
from fedalign.report.text import MISSING, Table, decimal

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


def number_column(title: str, name: str, *, digits: int = 3, scale: int = 1) -> Column:
    def cell(arm: ArmResult) -> str:
        if (estimate := arm.estimate(name)) is None:
            return MISSING
        spread = "" if estimate.sd is None else f" ± {decimal(scale * estimate.sd, digits)}"
        return decimal(scale * estimate.mean, digits) + spread + PARTIAL * (estimate.count < len(arm.outcomes))

    return Column(title, cell)


def share_column(title: str, name: str) -> Column:
    return number_column(f"{title} (%)", name, digits=1, scale=100)


def difference_column(title: str, name: str, *, scale: int, digits: int) -> Column:
    def bound(value: float) -> str:
        # A bound that rounds to zero keeps its sign, which says whether the interval holds zero.
        return ("-" if value < 0 else "+") + decimal(abs(value), digits)

    def text(difference: Difference | None) -> str:
        if difference is None:
            return MISSING
        mean = decimal(scale * difference.mean, digits, signed=True)
        interval = [bound(scale * value) for value in (difference.low, difference.high) if value is not None]
        return f"{mean} [{', '.join(interval)}]" if interval else mean

    return Column(title, lambda arm: text(arm.difference(name)))
