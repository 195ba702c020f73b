"""The charts of a comparison: each setting's curves, the differences from the baseline, and a sweep's results."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedalign.comparison.columns import interval_words
from fedalign.comparison.plan import Sweep
from fedalign.comparison.results import ArmResult, ComparisonResults
from fedalign.comparison.tables import uploaded, uploads_differ
from fedalign.report.chart import GREY, Chart, colour, dash, marker
from fedalign.report.panels import MAX_POINTS, PANELS, Series, draw_panel, drawn_by_task, epsilon_chart, spread_chart
from fedalign.report.series import by_round
from fedalign.report.text import printable
from fedalign.runs.metrics import METRICS, Metric
from fedalign.runs.record import RunRecord
from fedalign.util.formats import size

SWEPT = {
    "sweep-accuracy": METRICS["accuracy"],
    "sweep-rmse": METRICS["rmse"],
    "sweep-units-moved": METRICS["units_moved"],
    "sweep-calibrated-barrier": METRICS["calibrated_loss_barrier"],
}
"""The metric that each file draws."""
_MAX_TICKS = 10
_STRIP_ROW = 0.05
_MAX_STRIP = 0.3
MAX_ARMS_DRAWN = 40
_LONGEST_TICK = 48


def curve_charts(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> dict[str, Chart]:
    """By file name, the charts of one setting's `arms`, with a line for each arm."""
    score = comparison.score
    series = [Series(_legend(arm), arm.judged_runs) for arm in arms]
    panels = [panel for panel in PANELS if panel.compared and (panel.section != "Tasks" or drawn_by_task(series))]
    if comparison.by_client:
        # The chart of the main score shows the clients' mean already.
        panels = [panel for panel in panels if panel.section != "By client"]
    drawn = {panel.name: draw_panel(panel, series, first_line_only=True) for panel in panels}
    first = {
        score.name: drawn[score.name],
        "uploads": _against_upload(arms, score),
        "bytes": _against_bytes(series, score),
        "epsilon": epsilon_chart(series, score),
        "each-client": spread_chart(series, score),
    }
    return {name: chart for name, chart in (first | drawn).items() if chart}


def _against_bytes(series: Sequence[Series], score: Metric) -> Chart | None:
    caption = (
        "Sent is all that has travelled so far, down and up. A line further to the left learns more from each byte."
    )
    chart = Chart(f"{score.label} against bytes", caption, "Sent (MB)", score.label, percent=score.format.is_share)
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
    totals = itertools.accumulate(line.get("bytes_down", 0) + line.get("bytes_up", 0) for line in run.metrics)
    rounds = (line["round"] for line in run.metrics)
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
    chart = Chart(
        "Differences from the baseline",
        caption,
        f"{score.label}, {comparison.window.name()}, minus the baseline's ({score.format.difference_unit})",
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
    labels = [printable(arm.row.label) for arm, _, _ in paired]
    labels = [label if len(label) <= _LONGEST_TICK else f"{label[:30]}…{label[-17:]}" for label in labels]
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
    label = f"{arm.row.arm}, moving average" if arm.by_moving_average else arm.row.arm
    return f"{label} ({arm.problem})" if arm.problem else label


def sweep_charts(comparison: ComparisonResults, sweep: Sweep) -> dict[str, Chart]:
    """By file name, a chart of each measure that some run of `comparison` has, against the key of `sweep`."""
    lines = dict(itertools.islice(comparison.along(sweep).items(), MAX_ARMS_DRAWN))
    cells = [cell for line in lines.values() for cell in line]
    x, charts = np.array(list(sweep.values.values()), dtype=float), {}
    for file, metric in SWEPT.items():
        name, title, is_score = metric.name, metric.label, metric is comparison.score
        if not any(name in cell.values for cell in cells):
            continue
        caption = f"In the {comparison.window.name()}." if is_score else "Between clients, as last measured."
        if is_score and any(cell.by_moving_average for cell in cells):
            caption += " An arm with eval.ema is drawn by its moving average."
        if len(comparison.plan.seeds) > 1:
            caption += " Marks are means, and bars reach from the lowest seed to the highest."
        chart = Chart(f"{title} against {sweep.key}", caption, sweep.key, title, percent=metric.format.is_share)
        charts[file] = chart
        _set_x_axis(chart, x, list(sweep.values.values()))
        hollow = [_draw(chart, x, line, name, index) for index, line in enumerate(lines.values())]
        if any(hollow):
            chart.caption += " A hollow mark lacks some seeds, so it may flatter."
        if not is_score:
            chart.zero_line()
        _mark_diverged(chart, x, list(lines.values()))
    return charts | _against_epsilon(comparison, sweep, list(lines.values()))


def _against_epsilon(
    comparison: ComparisonResults, sweep: Sweep, lines: Sequence[Sequence[ArmResult]]
) -> dict[str, Chart]:
    """For a sweep that changes ε by another key, such as the noise multiplier: the score against each run's final ε."""
    score, spent = comparison.score, [[cell.estimate("epsilon") for cell in line] for line in lines]
    if sweep.key == "privacy.epsilon" or all(len({one.mean for one in line if one}) < 2 for line in spent):
        return {}
    caption = f"In the {comparison.window.name()}, with a dot for each value of {sweep.key}."
    chart = Chart(f"{score.label} against ε", caption, "ε", score.label, percent=score.format.is_share)
    places = [np.array([one.mean if one else np.nan for one in line]) for line in spent]
    for index, (x, line) in enumerate(zip(places, lines, strict=True)):
        _draw(chart, x, line, score.name, index)
    return {"sweep-epsilon": chart}


def _set_x_axis(chart: Chart, x: np.ndarray, labels: Sequence[str]) -> None:
    def narrowest_gap(places: np.ndarray) -> float:
        return float(np.diff(places).min() / np.ptp(places))

    if x[0] > 0 and x[-1] >= 4 * x[0] and narrowest_gap(np.log(x)) >= narrowest_gap(x):
        chart.axes.set_xscale("log")
        chart.axes.minorticks_off()
    # Diverged values at either end must stay in view, although no line reaches them.
    chart.axes.update_datalim([(value, 0) for value in x], updatey=False)
    step = -(-len(x) // _MAX_TICKS)
    chart.axes.set_xticks(x[::step], labels[::step])


def _draw(chart: Chart, x: np.ndarray, cells: Sequence[ArmResult], name: str, index: int) -> bool:
    """Draw one arm's line, with a break where no seed has a figure. Returns whether some dot lacks seeds."""
    seeds = [[value for value in cell.values.get(name, []) if value is not None] for cell in cells]
    mean, low, high = np.array([(np.mean(own), min(own), max(own)) if own else (np.nan,) * 3 for own in seeds]).T
    partial = np.array([0 < len(own) < len(cell.outcomes) for own, cell in zip(seeds, cells, strict=True)])
    shade, known = colour(index), np.isfinite(mean)
    shape = marker(shade)
    chart.axes.plot(x, mean, color=shade, linestyle=dash(index), linewidth=1.6, marker=shape, markersize=4)
    chart.axes.vlines(x[known], low[known], high[known], color=shade, alpha=0.3, linewidth=5)
    chart.axes.scatter(x[partial], mean[partial], s=36, marker=shape, facecolors="white", edgecolors=shade, zorder=3)
    chart.key(cells[0].row.arm, shade, dash(index))
    return bool(partial.any())


def _mark_diverged(chart: Chart, x: np.ndarray, lines: Sequence[Sequence[ArmResult]]) -> None:
    """Draw crosses in a strip below the data, with a row for each arm, so that they cannot pass for figures."""
    rows = {index: x[[cell.diverged for cell in line]] for index, line in enumerate(lines)}
    rows = {index: places for index, places in rows.items() if len(places)}
    if not rows:
        return
    axes, strip = chart.axes, min(_MAX_STRIP, _STRIP_ROW * (len(rows) + 1))
    low, high = axes.get_ylim()
    axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= high])
    bottom = low - (high - low) * strip / (1 - strip)
    axes.set_ylim(bottom, high)
    axes.axhspan(bottom, low, color="#f3f4f6", linewidth=0, zorder=0)
    axes.text(-0.01, strip / 2, "diverged", transform=axes.transAxes, ha="right", va="center", size=8, color="#374151")
    for height, (index, places) in zip(np.linspace(low, bottom, len(rows) + 2)[1:-1], rows.items(), strict=True):
        axes.scatter(places, [height] * len(places), s=30, marker="x", color=colour(index), label="diverged")
    chart.caption += " A cross marks a value at which some of that arm's seeds diverged, or all."
