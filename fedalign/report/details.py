"""Charts of a run that are not curves by round: paths between models, layers, and ranks against the error."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from fedalign.report.chart import Chart, colour, dash
from fedalign.report.series import barrier_scores, is_gossip, last_moved, last_row_with, main_scores
from fedalign.report.text import printable
from fedalign.runs.metrics import METRICS, Metric, lookup
from fedalign.runs.record import RunRecord

_MAX_PATHS = 10
_MAX_POINTS = 500
_PATHS = {
    "pair": ("between clients", "From one client (0) to another (1)"),
    "calibrated": ("between clients, calibrated", "From one client (0) to another (1)"),
    "aligned": ("between clients, after alignment", "From one client (0) to another, aligned (1)"),
    "to_global": ("from a client to the global model", "From the client (0) to the global model (1)"),
}
_READINGS = {
    "lower": "A hump above the straight line between the ends is a barrier; a dip means that mixing helps.",
    "higher": "A dip below the straight line between the ends is a barrier; a hump means that mixing helps.",
}
_RANKS = [METRICS[name] for name in ("feature_rank", "curvature_rank", "fisher_rank")]


def path_charts(runs: Sequence[RunRecord], labels: Sequence[str]) -> Iterator[Chart]:
    """The interpolation curves of each run's last measurement."""
    rows = [last_row_with(run, "barrier") for run in runs]
    rounds = ", ".join(map(str, sorted({row["round"] for row in rows if row})))
    for kind, (subject, xlabel) in _PATHS.items():
        curves = [_curves(row.get("barrier", {}).get("curves") or [], kind) for row in rows]
        if not any(curves):
            continue
        if kind != "to_global" and all(map(is_gossip, runs)):
            subject, xlabel = subject.replace("clients", "neighbours"), xlabel.replace("client", "node")
        for score in dict.fromkeys([METRICS["loss"], *(one for one in barrier_scores(runs) if one.name != "loss")]):
            metric, name, is_share, reading = (
                score.name,
                score.label,
                score.format.is_share,
                _READINGS[str(score.better)],
            )
            if all(value is None for paths in curves for curve in paths for value in curve.get(metric, [])):
                continue
            chart = Chart(f"{name} {subject}", f"Round {rounds}. {reading}", xlabel, name, percent=is_share)
            if len(runs) == 1:
                _draw_paths(chart, curves[0], metric)
            else:
                _draw_mean_paths(chart, curves, labels, metric)
            yield chart


def _curves(curves: Sequence[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    if kind == "calibrated":
        return [{key: curve[key] for key in ("clients", "alphas")} | curve[kind] for curve in curves if kind in curve]
    return [curve for curve in curves if curve["kind"] == kind]


def _draw_paths(chart: Chart, curves: Sequence[dict[str, Any]], metric: str) -> None:
    for index, curve in enumerate(curves[:_MAX_PATHS]):
        clients = " and ".join(map(str, curve["clients"]))
        label = f"clients {clients}" if len(curve["clients"]) > 1 else f"client {clients}"
        chart.line(curve["alphas"], curve[metric], label, colour=colour(index))
        ends = [curve[metric][0], curve[metric][-1]]
        chart.line([0, 1], ends, colour=colour(index), dash="dotted", linewidth=0.8, marker="")
    if len(curves) > _MAX_PATHS:
        chart.caption += f" The first {_MAX_PATHS} of {len(curves)} paths are drawn."


def _draw_mean_paths(chart: Chart, runs: Sequence[list[dict[str, Any]]], labels: Sequence[str], metric: str) -> None:
    chart.caption += " Each line is the mean of a run's paths."
    for index, (curves, label) in enumerate(zip(runs, labels, strict=True)):
        if curves and metric in curves[0]:
            mean = np.array([curve[metric] for curve in curves], dtype=float).mean(0)
            chart.line(curves[0]["alphas"], mean, label, colour=colour(index), dash=dash(index))


def moved_chart(runs: Sequence[RunRecord], labels: Sequence[str]) -> Chart | None:
    """Units moved by layer, in each run's last measurement."""
    return moved_by_layer(
        {label: last_moved(run).get("by_layer") or {} for run, label in zip(runs, labels, strict=True)}
    )


def moved_by_layer(shares: Mapping[str, Mapping[str, float]]) -> Chart | None:
    """Bars of `shares`, which holds each label's share by layer. None if no unit moved."""
    if not any(share for layers in shares.values() for share in layers.values()):
        return None
    names = list(dict.fromkeys(name for layers in shares.values() for name in layers))
    caption = "As last measured, and averaged over the pairs. Long bars mark the layers whose units changed places."
    height, thickness = max(3.1, 0.8 + 0.18 * len(names)), 0.8 / len(shares)
    chart = Chart("Units moved by layer", caption, "Share of the layer's units (%)", height=height, grid=False)
    for index, (label, layers) in enumerate(shares.items()):
        places = np.arange(len(names)) - 0.4 + thickness * (index + 0.5)
        chart.axes.barh(places, [100 * layers.get(name, 0) for name in names], thickness, color=colour(index))
        if len(shares) > 1:
            chart.key(label, colour(index))
    ticks = [printable(name if len(name) <= 30 else f"…{name[-29:]}") for name in names]
    chart.axes.set_yticks(range(len(names)), ticks, fontsize=8)
    chart.axes.set_ylim(len(names) - 0.5, -0.5)
    chart.figure.subplots_adjust(left=max(0.12, 0.04 + 0.012 * max(map(len, ticks))))
    return chart


def layer_charts(run: RunRecord, by_task: bool) -> Iterator[Chart]:
    for kind in ("dead", "dormant"):
        key = f"{kind}_by_layer"
        rows = [row for row in run.metrics if (row.get("diagnostics") or {}).get(key)]
        if len(rows) < 2:
            continue
        rows = rows[::-1][:: -(-len(rows) // _MAX_POINTS)][::-1]
        steps = [row["round"] / (run.config.stream.rounds_per_task if by_task else 1) for row in rows]
        caption = f"The share of each layer's units that are {kind}. It shows where the network loses capacity."
        xlabel = "Task" if by_task else "Round"
        chart = Chart(f"{kind.capitalize()} units by layer", caption, xlabel, "Share", percent=True, whole_x=True)
        for index, layer in enumerate(rows[-1]["diagnostics"][key]):
            shares = [row["diagnostics"][key].get(layer) for row in rows]
            chart.line(steps, shares, layer, colour=colour(index), dash=dash(index))
        chart.zero_line()
        yield chart


def rank_charts(runs: Sequence[RunRecord], labels: Sequence[str]) -> Iterator[Chart]:
    for score, rank in product(main_scores(runs), _RANKS):
        points = [_rank_and_error(run, rank, score) for run in runs]
        if all(len(pairs) < 2 for pairs in points):
            continue
        caption = (
            "One dot for each measurement, darker for later ones. If the error rises as the rank falls, lost rank "
            "goes with lost plasticity; that does not show which is the cause."
        )
        title, error = f"{rank.label} against the error", _error_label(score)
        chart = Chart(title, caption, rank.label, error, percent=score.format.is_share, whole_x=True)
        for index, (pairs, label) in enumerate(zip(points, labels, strict=True)):
            if pairs:
                ranks, errors = zip(*pairs[:: -(-len(pairs) // _MAX_POINTS)], strict=True)
                shades: Any = np.linspace(0.3, 1, len(ranks))
                chart.axes.scatter(ranks, errors, s=16, color=colour(index), alpha=shades, linewidths=0)
                if len(runs) > 1:
                    chart.key(label, colour(index))
        yield chart


def _error_label(score: Metric) -> str:
    return score.label if score.better == "lower" else "Error" if score.name == "accuracy" else f"1 − {score.noun}"


def _rank_and_error(run: RunRecord, rank: Metric, score: Metric) -> list[tuple[float, float]]:
    """In a stream, each rank is set against the error at the end of its task, when there has been time to learn."""
    ends = {row["task"]: lookup(row, score.path) for row in run.metrics if row.get("task_end")}
    pairs = [
        (lookup(row, rank.path), ends.get(row.get("task")) if ends else lookup(row, score.path)) for row in run.metrics
    ]
    return [(x, 1 - y if score.better == "higher" else y) for x, y in pairs if x is not None and y is not None]
