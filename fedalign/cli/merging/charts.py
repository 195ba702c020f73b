"""Charts of the paths, pairs, layers and plane between models."""

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedalign.cli.merging.results import ALIGNED, AS_GIVEN, REPAIRED, Study, number
from fedalign.cli.merging.search import Search
from fedalign.fusion import Plane
from fedalign.report.chart import Chart, colour, dash

_COLOURS = {AS_GIVEN: colour(1), ALIGNED: colour(0), REPAIRED: colour(2)}
_LABELLED_MODELS = 8
_LEVELS = 14


def path_chart(study: Study, metric: str, *, calibrated: bool = False) -> Chart:
    shape = "A hump" if metric == "loss" else "A dip"
    several = " There is a line for each pair." if len(study.pairs) > 1 else ""
    caption = f"{shape} is a barrier; along a level line the two models can be averaged at no cost.{several}"
    name = metric.capitalize()
    title = f"Calibrated {metric} along the path" if calibrated else f"{name} along the path"
    chart = Chart(title, caption, "α", name, percent=metric == "accuracy")
    for pair in study.pairs:
        for stage, curve in pair.curves.items():
            values = getattr(curve.calibrated if calibrated else curve, metric)
            chart.line(curve.alphas, values, stage, colour=_COLOURS[stage], alpha=0.7 if several else 1)
    return chart


def search_chart(search: Search, metric: str) -> Chart:
    across, *lines = search.varied
    name = f"{search.split_name} {metric}"
    caption = "The ring marks the choice." + "".join(f" There is a line for each {other}." for other in lines)
    chart = Chart(f"{name} by {across}", caption, across.capitalize(), name, percent=metric == "accuracy")
    for index, (label, trials) in enumerate(search.rows().items()):
        points = [trial.settings[across] for trial in trials], [getattr(trial, metric) for trial in trials]
        chart.line(*points, label if lines else None, colour=colour(index), dash=dash(index))
    chart.axes.plot(search.best.settings[across], getattr(search.best, metric), "ko", markersize=11, fillstyle="none")
    if across == "ridge" and all(trial.settings[across] for trial in search.trials):
        chart.axes.set_xscale("log")
        chart.axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if metric == "loss" and 0 < search.best.loss < np.inf:
        # A scale that is much too large has a loss that would flatten the rest.
        chart.axes.set_ylim(0, min(1.05 * chart.axes.get_ylim()[1], 4 * search.best.loss))
    return chart


def matrix_chart(study: Study, stage: str) -> Chart:
    count = len(study.members)
    barriers = np.full((count, count), np.nan)
    for pair in study.pairs:
        barriers[pair.first, pair.second] = barriers[pair.second, pair.first] = pair.curves[stage].loss_barrier
    every = np.array([curve.loss_barrier for pair in study.pairs for curve in pair.curves.values()])
    highest = every[np.isfinite(every)].max(initial=1e-3)
    caption = "A cell is the loss barrier between two models: the darker, the higher. All the matrices share one scale."
    chart = Chart(f"Pairs, {stage}", caption, "Model", "Model", grid=False)
    mesh = chart.axes.pcolormesh(np.ma.masked_invalid(barriers), cmap="Blues", vmin=0, vmax=highest)
    shown = np.arange(0, count, -(-count // 16))
    for axis in (chart.axes.xaxis, chart.axes.yaxis):
        axis.set_ticks(shown + 0.5, [str(index + 1) for index in shown])
    chart.axes.invert_yaxis()
    if count > _LABELLED_MODELS:
        chart.figure.colorbar(mesh).ax.tick_params(labelsize=8)
        return chart
    for (row, column), value in np.ndenumerate(barriers):
        shade = "white" if value > 0.55 * highest else "black"
        chart.axes.text(column + 0.5, row + 0.5, number(value), ha="center", va="center", color=shade, fontsize=9)
    return chart


def layers_chart(layers: dict[str, dict[str, float]]) -> Chart:
    names = list(layers[AS_GIVEN])
    caption = (
        "The rise in loss when one layer alone is set to the mean of models 1 and 2, averaged over doing so in each. "
        "Long bars mark the layers in which the two disagree."
    )
    height = max(3.1, 0.8 + 0.18 * len(names))
    chart = Chart("Barriers layer by layer", caption, "Rise in loss", height=height, grid=False)
    thickness = 0.8 / len(layers)
    for index, (stage, rises) in enumerate(layers.items()):
        lengths = np.nan_to_num(list(rises.values()), nan=0, posinf=0, neginf=0)
        places = np.arange(len(names)) - 0.4 + thickness * (index + 0.5)
        chart.axes.barh(places, lengths, thickness, color=_COLOURS[stage])
        chart.key(stage, _COLOURS[stage])
    labels = [name if len(name) <= 30 else f"…{name[-29:]}" for name in names]
    chart.axes.set_yticks(range(len(names)), labels, fontsize=8)
    chart.axes.set_ylim(len(names) - 0.5, -0.5)
    chart.axes.axvline(0, color="#9ca3af", linewidth=0.8)
    chart.figure.subplots_adjust(left=max(0.12, 0.04 + 0.012 * max(map(len, labels))))
    return chart


def plane_chart(plane: Plane, labels: list[str]) -> Chart:
    caption = (
        "The loss over the plane through three models, on a logarithmic colour scale: light is low. "
        "Models in one light region share a basin. The axes are distances between weights."
    )
    chart = Chart("The loss plane", caption, "Distance along the line from 1 to 2", "Distance from it", grid=False)
    loss = np.ma.masked_invalid(np.log10(np.maximum(plane.loss, 1e-6)))
    if loss.count():
        levels = np.linspace(loss.min(), loss.max() + 1e-3, _LEVELS + 1)
        filled = chart.axes.contourf(plane.x, plane.y, loss, levels, cmap="YlGnBu")
        bar = chart.figure.colorbar(filled, format=FuncFormatter(lambda value, _: f"{10**value:.3g}"))
        bar.ax.tick_params(labelsize=8)
    xs, ys = zip(*plane.corners, plane.corners[0], strict=True)
    chart.axes.plot(xs, ys, "o--", color="black", linewidth=0.7, markersize=5, markerfacecolor="white")
    box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1.5}
    for label, corner, lift in zip(labels, plane.corners, (-13, -13, 7), strict=True):
        chart.axes.annotate(label, corner, (0, lift), textcoords="offset points", ha="center", fontsize=8, bbox=box)
    return chart
