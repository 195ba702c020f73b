"""The page of `fedalign barrier`, `fuse` and `star`, and its charts."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import FuncFormatter

from fedalign.cli.merging.methods import Search
from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.outputs import Terminal
from fedalign.cli.merging.paths import ALIGNED, AS_GIVEN, REPAIRED, BarrierStudy, measure_details
from fedalign.cli.merging.tables import (
    alignment_tables,
    ensembles_table,
    members_table,
    metric_tables,
    number,
    pairs_table,
)
from fedalign.config import Config
from fedalign.fusion import Plane
from fedalign.report.chart import Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.text import TextTable, flat_settings, show
from fedalign.report.words import proper
from fedalign.runs.metrics import ACCURACY, LOSS, Metric
from fedalign.util.formats import percent

_COLOURS = {AS_GIVEN: colour(1), ALIGNED: colour(0), REPAIRED: colour(2)}
_LABELLED_MODELS = 8
_LEVELS = 14


def paths_page(
    title: str,
    models: ModelSet,
    terminal: Terminal,
    study: BarrierStudy,
    tables: Sequence[TextTable] = (),
    headline: Mapping[str, float] | None = None,
    *,
    answer: str = "",
    first: Mapping[str, str] | None = None,
) -> str:
    """Measure the details of `study`, and return its page as HTML.

    `tables` are the command's own results, which come before the paths. The page opens with the mean barriers, in a
    sentence and as tiles. `answer` replaces the sentence and `headline` the tiles, and `first` adds tiles before them.
    """
    config, details = models.config, measure_details(models, terminal, study)
    page = Page(title, f"{proper(config.model.name)} · {proper(config.data.name)} · alignment: {study.method}")
    stages = list(study.pairs[0].curves)
    name = "Loss barrier" if len(study.pairs) == 1 else "Mean loss barrier"
    means = {stage: statistics.fmean(pair.curves[stage].loss_barrier for pair in study.pairs) for stage in stages}
    found = ", and ".join(f"{number(mean)} {stage}" for stage, mean in means.items())
    page.text(answer or f"The {name.lower()} between the models is {found}.", stressed=True)
    headline = headline or {f"{name}, {stage}": mean for stage, mean in means.items()}
    facts, moved = {label: number(value) for label, value in headline.items()}, study.moved
    if calibrated := [pair.last.calibrated.loss_barrier for pair in study.pairs if pair.last.calibrated]:
        facts[f"Calibrated, {stages[-1]}"] = number(statistics.fmean(calibrated))
    page.facts({**(first or {})} | facts | ({"Units moved": percent(moved.share)} if moved else {}))
    for warning in terminal.warnings:
        page.warning(f"Warning: {warning}.")
    for table in (*tables, members_table(study.members, models.judging.asked, "Models on the paths below")):
        page.text_table(table)

    page.section(
        "Paths between the models",
        "A path mixes two models' weights, from one (α = 0) to the other (α = 1). Its loss barrier is the most that "
        "the loss rises above the straight line between its ends, and its accuracy barrier is the largest share of "
        "that line's accuracy that is lost. The midpoint gap is the rise at α = ½: below zero, the mean of the two "
        "models beats them.",
    )
    page.chart(_path_chart(study, LOSS))
    if not math.isnan(study.members[0].score.accuracy):
        page.chart(_path_chart(study, ACCURACY))
    for metric in study.asked:
        page.chart(_path_chart(study, metric))
    for table in (pairs_table(study), *metric_tables(study)):
        page.text_table(table)

    page.section("Alignment")
    if calibrated:
        page.text(
            "Models that favour different classes, or are overconfident, gain from averaging whether or not their "
            "neurons are aligned. Calibration takes both out, and units moved reads the weights alone."
        )
        page.chart(_path_chart(study, LOSS, calibrated=True))
        page.chart(_path_chart(study, ACCURACY, calibrated=True))
    for table in alignment_tables(study):
        page.text_table(table)

    if len(study.members) > 2:
        page.section("Barrier matrix")
        for stage in stages:
            page.chart(_matrix_chart(study, stage))

    page.section("Where the barrier lies", f"On {details.examples:,} {study.split} examples, without REPAIR.")
    page.chart(_layers_chart(details.layers))
    if details.plane is None:
        page.text(
            "There is no loss plane: it takes three models that are not on one line, "
            "such as two models and an aligned copy of the second that differs from it."
        )
    else:
        page.chart(_plane_chart(details.plane, details.corner_labels))

    page.section("Ensembles of models 1 and 2")
    examples = details.ensemble_examples
    caption = (
        f"Each averages its members' probabilities, on {examples:,} {study.split} examples. Calibration error "
        "is the mean gap between confidence and accuracy. Confidence AUROC is the chance that a right answer is more "
        "confident than a wrong one."
    )
    if math.isnan(study.members[0].score.accuracy):
        caption = f"Each averages its members' predictions, on {examples:,} {study.split} examples."
    page.text_table(ensembles_table("", details.ensembles, caption))
    _add_settings(page, config)
    return page.html()


def merge_page(
    config: Config,
    recipe: str,
    answer: str,
    facts: Mapping[str, str],
    tables: Sequence[TextTable],
    search: Search | None,
    warnings: Sequence[str],
) -> str:
    """The HTML page of any merge but a mean on one data set: its tables and its search, with no paths."""
    page = Page("A fused model", f"{proper(config.model.name)} · {recipe} · alignment: {config.barrier.align}")
    page.text(answer, stressed=True)
    page.facts(facts)
    for warning in warnings:
        page.warning(f"Warning: {warning}.")
    for table in tables:
        page.text_table(table)
    if search:
        page.section("The search", search.conditions)
        for metric in search.drawn:
            page.chart(_search_chart(search, metric))
        page.text_table(search.table())
    _add_settings(page, config)
    return page.html()


def _add_settings(page: Page, config: Config) -> None:
    paths = ("barrier.points", "barrier.examples", "barrier.calibration_")
    rows = [
        [key, show(value)]
        for key, value in flat_settings(config).items()
        if key.startswith(("seed", "data.", "model.", "stream.name", *paths)) and value not in (None, [])
    ]
    page.table(["Key", "Value"], rows, title="Settings", text_columns=2, folded=True)


def _path_chart(study: BarrierStudy, metric: Metric, *, calibrated: bool = False) -> Chart:
    shape = "A hump" if metric.better == "lower" else "A dip"
    several = " There is a line for each pair." if len(study.pairs) > 1 else ""
    caption = f"{shape} is a barrier; along a level line the two models can be averaged at no cost.{several}"
    name = metric.label
    title = f"Calibrated {metric.noun} along the path" if calibrated else f"{name} along the path"
    chart = Chart(title, caption, "From one model (0) to the other (1)", name, percent=metric.format.is_share)
    for pair in study.pairs:
        for stage, curve in pair.curves.items():
            values = ((calibrated and curve.calibrated) or curve).figures[metric.name]
            chart.line(curve.alphas, values, stage, colour=_COLOURS[stage], alpha=0.7 if several else 1)
    return chart


def _search_chart(search: Search, metric: Metric) -> Chart:
    across, *lines = search.varied
    name = f"Validation {metric.noun}"
    caption = "The ring marks the choice." + "".join(f" There is a line for each {other}." for other in lines)
    chart = Chart(f"{name} by {across}", caption, across.capitalize(), name, percent=metric.format.is_share)
    for index, (label, trials) in enumerate(search.rows().items()):
        points = [trial.settings[across] for trial in trials], [trial.scores[metric.name] for trial in trials]
        chart.line(*points, label if lines else None, colour=colour(index), dash=dash(index))
    chart.axes.plot(
        search.best.settings[across], search.best.scores[metric.name], "ko", markersize=11, fillstyle="none"
    )
    if across == "ridge" and all(trial.settings[across] for trial in search.trials):
        chart.axes.set_xscale("log")
        chart.axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if metric.name == "loss" and 0 < search.best.loss < np.inf:
        # A scale that is much too large has a loss that would flatten the rest.
        chart.axes.set_ylim(0, min(1.05 * chart.axes.get_ylim()[1], 4 * search.best.loss))
    return chart


def _matrix_chart(study: BarrierStudy, stage: str) -> Chart:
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


def _layers_chart(layers: dict[str, dict[str, float]]) -> Chart:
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


def _plane_chart(plane: Plane, labels: list[str]) -> Chart:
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
