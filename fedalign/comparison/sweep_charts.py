"""A sweep's results against its key, with a line for each arm."""

import itertools
from collections.abc import Sequence

import numpy as np

from fedalign.comparison.plan import Sweep
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.report.chart import _SHAPES, Chart, colour, dash
from fedalign.runs.metrics import METRICS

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


def sweep_charts(comparison: Comparison, sweep: Sweep, most_arms: int) -> dict[str, Chart]:
    """By file name, a chart of each measure that some run of `comparison` has, for its first `most_arms` arms."""
    lines = dict(itertools.islice(comparison.along(sweep).items(), most_arms))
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


def _against_epsilon(comparison: Comparison, sweep: Sweep, lines: Sequence[Sequence[ArmResult]]) -> dict[str, Chart]:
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
    """The line breaks where no seed has a figure. Returns whether some dot lacks seeds."""
    seeds = [[value for value in cell.values.get(name, []) if value is not None] for cell in cells]
    mean, low, high = np.array([(np.mean(own), min(own), max(own)) if own else (np.nan,) * 3 for own in seeds]).T
    partial = np.array([0 < len(own) < len(cell.outcomes) for own, cell in zip(seeds, cells, strict=True)])
    shade, known = colour(index), np.isfinite(mean)
    marker = _SHAPES[shade][0]
    chart.axes.plot(x, mean, color=shade, linestyle=dash(index), linewidth=1.6, marker=marker, markersize=4)
    chart.axes.vlines(x[known], low[known], high[known], color=shade, alpha=0.3, linewidth=5)
    chart.axes.scatter(x[partial], mean[partial], s=36, marker=marker, facecolors="white", edgecolors=shade, zorder=3)
    chart.key(cells[0].row.arm, shade, dash(index))
    return bool(partial.any())


def _mark_diverged(chart: Chart, x: np.ndarray, lines: Sequence[Sequence[ArmResult]]) -> None:
    """Crosses go in a strip below the data, with a row for each arm, where they cannot pass for figures."""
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
