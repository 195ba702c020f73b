"""The charts of a comparison: each setting's curves, and the differences from the baseline."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.columns import interval_words
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.tables import uploaded, uploads_differ
from fedalign.report.chart import GREY, Chart, colour, dash
from fedalign.report.curves import MAX_POINTS, Series, draw_panel, drawn_by_task, epsilon_chart, spread_chart
from fedalign.report.panels import panels_for, score_panel
from fedalign.report.series import by_round, bytes_by_round
from fedalign.report.text import printable
from fedalign.runs.metrics import Metric
from fedalign.runs.record import RunRecord
from fedalign.util.formats import size

MAX_ARMS_DRAWN = 40
_LONGEST_TICK = 80


def score_charts(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> dict[str, Chart]:
    """By file name, the main score of one setting's `arms` against simulated time, and by round if rounds compare."""
    panel, series, target = score_panel(comparison.score), _series(arms), arms[0].target
    timed = draw_panel(panel, series, first_line_only=True, by_time=True)
    if timed and target is not None:
        timed.axes.axhline(target, color=GREY, linewidth=0.8, linestyle="dotted", zorder=1)
        timed.key("target", GREY, "dotted")
    counted = None if any(arm.has_other_rounds for arm in arms) else draw_panel(panel, series, first_line_only=True)
    return {name: chart for name, chart in (("time", timed), (panel.name, counted)) if chart}


def curve_charts(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> dict[str, Chart]:
    """By file name, all the charts of one setting's `arms`, with a line for each arm."""
    score, series, by_time = comparison.score, _series(arms), any(arm.has_other_rounds for arm in arms)
    # Where arms are judged by client, the chart of the main score shows the clients' mean already.
    left_out = {"Tasks": not drawn_by_task(series), "By client": comparison.by_client}
    charts = {
        "uploads": _against_upload(arms, score),
        "bytes": _against_bytes(series, score),
        "epsilon": epsilon_chart(series, score),
        "each-client": spread_chart(series, score),
    } | {
        panel.name: draw_panel(panel, series, first_line_only=True, by_time=by_time)
        for panel in panels_for(comparison.runs)
        if panel.compared and panel.name != score.name and not left_out.get(panel.section)
    }
    return score_charts(comparison, arms) | {name: chart for name, chart in charts.items() if chart}


def _series(arms: Sequence[ArmResult]) -> list[Series]:
    return [Series(_legend(arm), arm.judged_runs) for arm in arms]


def _against_bytes(series: Sequence[Series], score: Metric) -> Chart | None:
    caption = (
        "Sent is all that has travelled so far, down and up. A line further to the left learns more from each byte."
    )
    chart = Chart(f"{score.label} against bytes", caption, "Sent so far", score.label, percent=score.format.is_share)
    chart.axes.xaxis.set_major_formatter(FuncFormatter(lambda megabytes, _: size(1e6 * megabytes)))
    for index, entry in enumerate(series):
        curves = [_bytes_and_score(run, score) for run in entry.runs]
        if curves and len(steps := sorted(set.intersection(*map(set, curves)))) > 1:
            steps = steps[::-1][:: -(-len(steps) // MAX_POINTS)][::-1]
            sent, scores = np.array([[curve[step] for step in steps] for curve in curves]).transpose(2, 0, 1)
            band = (scores.min(0), scores.max(0)) if len(curves) > 1 else None
            if sent.any():
                style: dict[str, Any] = {"colour": colour(index), "dash": dash(index), "band": band}
                chart.line(sent.mean(0) / 1e6, scores.mean(0), entry.label, **style)
    return chart if chart.keys else None


def _bytes_and_score(run: RunRecord, score: Metric) -> dict[int, tuple[float, float]]:
    scores = by_round(run, score.path)
    rounds = bytes_by_round(run)
    totals = itertools.accumulate(rounds.values())
    return {step: (total, scores[step]) for step, total in zip(rounds, totals, strict=True) if step in scores}


def difference_chart(comparison: ComparisonResults) -> Chart | None:
    """Each arm's difference from its baseline, with the interval. None if there is no interval to draw."""
    paired = [
        (arm, difference, colour(index))
        for group in comparison.groups().values()
        for index, arm in enumerate(group)
        if (difference := arm.difference())
    ][:MAX_ARMS_DRAWN]
    if not paired or len(comparison.plan.seeds) == 1:
        return None
    score, scale = comparison.score, comparison.score.format.scale
    caption = (
        f"Dots are means, and ticks single seeds. Bars are {interval_words(comparison)}. "
        "A bar that crosses zero shows no clear difference."
    )
    if score.better == "lower":
        caption += " Left of zero is better."
    unit = score.format.difference_unit
    chart = Chart(
        "Differences from the baseline",
        caption,
        f"{score.label}, {comparison.window.name()}, minus the baseline's{unit and f' ({unit})'}",
        wide=True,
        height=1.0 + 0.32 * len(paired),
        grid=False,
    )
    for position, (arm, difference, shade) in enumerate(paired):
        assert arm.baseline is not None
        seeds = zip(arm.values[score.name], arm.baseline.values[score.name], strict=True)
        points = [scale * (own - base) for own, base in seeds if own is not None and base is not None]
        chart.axes.plot(points, [position] * len(points), "|", color=shade, markersize=11, alpha=0.6)
        chart.axes.plot(scale * difference.mean, position, "o", color=shade)
        if difference.low is not None and difference.high is not None:
            chart.axes.hlines(position, scale * difference.low, scale * difference.high, color=shade, linewidth=2)
    labels = [printable(arm.label) for arm, _, _ in paired]
    labels = [label if len(label) <= _LONGEST_TICK else f"{label[:_LONGEST_TICK]}…" for label in labels]
    chart.axes.set_yticks(range(len(paired)), labels, color="#1f2937")
    chart.axes.set_ylim(len(paired) - 0.5, -0.5)
    chart.axes.axvline(0, color=GREY, linewidth=0.8)
    chart.figure.subplots_adjust(left=0.03 + 0.0072 * max(map(len, labels)))
    return chart


def _against_upload(arms: Sequence[ArmResult], score: Metric) -> Chart | None:
    """A point for each of a group's `arms`: its final `score` against its upload."""
    if not uploads_differ(arms):
        return None
    caption = "Marks are means, and bars reach from the lowest seed to the highest. Further left is less sent."
    title = f"{score.label} against upload"
    chart = Chart(title, caption, "Uploaded in all rounds", score.label, percent=score.format.is_share)
    for index, arm in enumerate(arms):
        scores = [value for value in arm.values.get(score.name, []) if value is not None]
        if scores and (sent := uploaded(arm)):
            label, band = _legend(arm), ([min(scores)], [max(scores)])
            chart.line([sent], [fmean(scores)], label, colour=colour(index), dash=dash(index), band=band, markersize=6)
    low, high = chart.axes.dataLim.intervalx
    if high > 10 * low:
        chart.axes.set_xscale("log")
        chart.axes.set_xlim(10 ** math.floor(math.log10(low / 1.1)), 1.3 * high)
        chart.axes.minorticks_off()
    chart.axes.xaxis.set_major_formatter(FuncFormatter(lambda sent, _: size(sent)))
    return chart


def _legend(arm: ArmResult) -> str:
    label = f"{arm.name}, moving average" if arm.by_moving_average and "moving average" not in arm.name else arm.name
    return f"{label} ({arm.problem})" if arm.problem else label
