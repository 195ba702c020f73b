"""The charts of a sweep: the gain over the baseline, and each measure, against the swept key."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.charts import MAX_ARMS_DRAWN
from fedalign.comparison.columns import gains, interval_words
from fedalign.comparison.measures import TIME
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.sweep import Sweep
from fedalign.report.chart import GREY, Chart, colour, dash, marker
from fedalign.report.words import key_words
from fedalign.runs.metrics import METRICS

_MAX_TICKS = 10
_STRIP_ROW = 0.05
_MAX_STRIP = 0.3
# The lines' marks at one value stand side by side, over this share of the way to the next value.
_SPREAD = 0.3

Lines = dict[str, list[ArmResult]]


def sweep_charts(comparison: ComparisonResults, sweep: Sweep) -> dict[str, Chart]:
    """By file name, the gain and, if the settings are the values of one number, the measures themselves."""
    lines = {
        ", ".join(filter(None, (arms[0].name, others))): arms
        for others, block in comparison.along(sweep).items()
        for arms in block
    }
    charts = {}
    for gain in gains(comparison):
        if chart := _gain_chart(comparison, sweep, lines, gain.measure):
            charts["speed-up" if gain.measure == TIME else "gain"] = chart
    if sweep.is_numeric and (len(sweep.rows) == 1 or not charts):
        lines = dict(list(lines.items())[:MAX_ARMS_DRAWN])
        charts |= _level_charts(comparison, sweep, lines) | _against_epsilon(comparison, sweep, lines)
    return charts


def _gain_chart(comparison: ComparisonResults, sweep: Sweep, lines: Lines, measure: str) -> Chart | None:
    score, is_time = comparison.score, measure == TIME

    def figures(arm: ArmResult) -> Any:
        if is_time:
            return (arm.speedup.ratio, arm.speedup.low, arm.speedup.high) if arm.speedup else [None] * 3
        found = arm.difference()
        return score.format.scale * np.array((found.mean, found.low, found.high) if found else [None] * 3, dtype=float)

    points = {label: np.array(list(map(figures, arms)), dtype=float).T for label, arms in lines.items()}
    points = dict([(label, one) for label, one in points.items() if np.isfinite(one[0]).any()][:MAX_ARMS_DRAWN])
    if not points:
        return None
    baseline = next(arm.baseline.name for arm in comparison.arms if arm.baseline)
    unit = score.format.difference_unit
    ylabel = "Speed-up to the target (×)" if is_time else f"Difference in {score.noun}{unit and f' ({unit})'}"
    caption = "" if is_time else f"In the {comparison.window.name()}. "
    caption += "Below the line is better." if score.better == "lower" and not is_time else "Above the line is better."
    if len(comparison.plan.seeds) > 1:
        caption += (
            f" Bars are {interval_words(comparison, measure)}. A mark is filled where its bar leaves the line out."
        )
    chart = Chart(f"{'Speed-up' if is_time else 'Gain'} over {baseline}", caption, sweep.title, ylabel)
    places = np.arange(len(sweep.values))
    shifts = np.linspace(-_SPREAD, _SPREAD, len(points) + 2)[1:-1]
    for index, (label, (mean, low, high)) in enumerate(points.items()):
        x, shade = places + shifts[index], colour(index)
        style = dash(index) if sweep.is_numeric else "none"
        chart.axes.plot(x, mean, color=shade, linestyle=style, linewidth=1.4)
        # A bound's open end is left out, so that its bar runs from the mark to the end that is known.
        low, high = (np.where(np.isfinite(end) & ((end > 0) | (not is_time)), end, mean) for end in (low, high))
        chart.axes.vlines(x, low, high, color=shade, alpha=0.5, linewidth=1.4)
        faces = [shade if arm.lead(measure) else "white" for arm in lines[label]]
        chart.axes.scatter(x, mean, s=26, marker=marker(shade), facecolors=faces, edgecolors=shade, zorder=3)
        chart.key(label, shade, dash(index))
    if is_time and any(arm.speedup and arm.speedup.bound for arm in comparison.arms):
        chart.caption += " A mark with half a bar is a bound, since some run missed the target."
    step = -(-len(places) // _MAX_TICKS)
    chart.axes.set_xticks(places[::step], sweep.ticks[::step])
    chart.axes.set_xlim(-0.5, len(places) - 0.5)
    chart.axes.axhline(int(is_time), color=GREY, linewidth=0.8, zorder=1)
    return chart


def _level_charts(comparison: ComparisonResults, sweep: Sweep, lines: Lines) -> dict[str, Chart]:
    cells = [cell for line in lines.values() for cell in line]
    x, charts = np.array(sweep.values, dtype=float), {}
    for file, metric in (
        (f"sweep-{comparison.score.name}", comparison.score),
        ("sweep-units-moved", METRICS["units_moved"]),
        ("sweep-calibrated-barrier", METRICS["calibrated_loss_barrier"]),
    ):
        name, label, is_score = metric.name, metric.label, metric is comparison.score
        if not any(any(cell.values.get(name, [])) for cell in cells):
            continue
        caption = f"In the {comparison.window.name()}." if is_score else "Between clients, as last measured."
        if is_score and any(cell.by_moving_average for cell in cells):
            caption += " An arm with a moving average is drawn by that average."
        if len(comparison.plan.seeds) > 1:
            caption += " Marks are means, and bars reach from the lowest seed to the highest."
        title = f"{label} against {key_words(sweep.key)}"
        charts[file] = chart = Chart(title, caption, sweep.title, label, percent=metric.format.is_share)
        _set_x_axis(chart, x, sweep.values)
        hollow = [_draw(chart, x, *line, name, index) for index, line in enumerate(lines.items())]
        if any(hollow):
            chart.caption += " A hollow mark lacks some seeds, so it may flatter."
        if not is_score:
            chart.zero_line()
        _mark_diverged(chart, x, list(lines.values()))
    return charts


def _against_epsilon(comparison: ComparisonResults, sweep: Sweep, lines: Lines) -> dict[str, Chart]:
    """For a sweep that changes ε by another key, such as the noise multiplier: the score against each run's final ε."""
    score, spent = comparison.score, [[cell.estimate("epsilon") for cell in line] for line in lines.values()]
    if sweep.key == "privacy.epsilon" or all(len({one.mean for one in line if one}) < 2 for line in spent):
        return {}
    caption = f"In the {comparison.window.name()}, with a mark for each {key_words(sweep.key)}."
    chart = Chart(f"{score.label} against ε", caption, "ε", score.label, percent=score.format.is_share)
    places = [np.array([one.mean if one else np.nan for one in line]) for line in spent]
    for index, (x, line) in enumerate(zip(places, lines.items(), strict=True)):
        _draw(chart, x, *line, score.name, index)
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


def _draw(chart: Chart, x: np.ndarray, label: str, cells: Sequence[ArmResult], name: str, index: int) -> bool:
    """Draw one arm's line, with a break where no seed has a figure. Returns whether some dot lacks seeds."""
    seeds = [[value for value in cell.values.get(name, []) if value is not None] for cell in cells]
    mean, low, high = np.array([(np.mean(own), min(own), max(own)) if own else (np.nan,) * 3 for own in seeds]).T
    partial = np.array([0 < len(own) < len(cell.outcomes) for own, cell in zip(seeds, cells, strict=True)])
    shade, known = colour(index), np.isfinite(mean)
    shape = marker(shade)
    chart.axes.plot(x, mean, color=shade, linestyle=dash(index), linewidth=1.6, marker=shape, markersize=4)
    chart.axes.vlines(x[known], low[known], high[known], color=shade, alpha=0.3, linewidth=5)
    chart.axes.scatter(x[partial], mean[partial], s=36, marker=shape, facecolors="white", edgecolors=shade, zorder=3)
    chart.key(label, shade, dash(index))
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
