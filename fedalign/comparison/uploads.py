"""What each arm uploaded, as a table and against its score. Both appear only where the arms differ in that."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from fedalign.comparison.columns import Column, arm_table, difference_column
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.report.series import by_round
from fedalign.report.text import MISSING, Table
from fedalign.runs.metrics import Metric
from fedalign.runs.metrics.formats import size

if TYPE_CHECKING:
    from fedalign.report.chart import Chart

# Totals closer than this differ only by a few rejected replies, or by headers.
_LEAST_RATIO = 1.1


def upload_table(comparison: Comparison) -> Table:
    def total(arm: ArmResult) -> str:
        return size(_uploaded(arm)) if arm.runs else MISSING

    def smaller(arm: ArmResult) -> str:
        own, baseline = _uploaded(arm), _uploaded(arm.baseline or arm)
        return f"{baseline / own:,.1f}" if own and baseline else MISSING

    score = comparison.score
    difference = Column(f"{score.label} difference", difference_column(score.name).cell)
    columns = [Column("Uploaded", total), Column("Times smaller", smaller), difference]
    caption = "What all clients sent up in one run, as the mean over the seeds, and against the baseline's."
    return arm_table(comparison, "Uploads", columns if any(map(_differ, comparison.groups().values())) else [], caption)


def upload_chart(arms: Sequence[ArmResult], score: Metric) -> "Chart | None":
    """A point for each of a group's `arms`: its final `score` against its upload."""
    # Imported late, since the tables need no Matplotlib.
    from matplotlib.ticker import FuncFormatter

    from fedalign.report.chart import Chart, colour, dash

    if not _differ(arms):
        return None
    caption = "Marks are means, and bars reach from the lowest seed to the highest. Further left is less sent."
    title = f"{score.label} against upload"
    chart = Chart(title, caption, "Uploaded in all rounds", score.label, percent=score.format.is_share)
    for index, arm in enumerate(arms):
        scores = [value for value in arm.values.get(score.name, []) if value is not None]
        if scores and (sent := _uploaded(arm)):
            label, band = arm.row.arm + f" ({arm.problem})" * bool(arm.problem), ([min(scores)], [max(scores)])
            chart.line([sent], [fmean(scores)], label, colour=colour(index), dash=dash(index), band=band, markersize=6)
    low, high = chart.axes.dataLim.intervalx
    if high > 10 * low:
        chart.axes.set_xscale("log")
        chart.axes.set_xlim(10 ** math.floor(math.log10(low / 1.1)), 1.3 * high)
        chart.axes.minorticks_off()
    chart.axes.xaxis.set_major_formatter(FuncFormatter(lambda sent, _: size(sent)))
    return chart


def _uploaded(arm: ArmResult) -> float:
    return fmean(sum(by_round(run, "bytes_up").values()) for run in arm.runs) if arm.runs else 0.0


def _differ(arms: Sequence[ArmResult]) -> bool:
    totals = [total for total in map(_uploaded, arms) if total]
    return bool(totals) and max(totals) > _LEAST_RATIO * min(totals)
