"""The part of a page that shows how each client fares on its own test examples."""

from collections.abc import Sequence

import numpy as np

from fedalign.report.chart import Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.panels import Series
from fedalign.report.series import last_row_with, latest
from fedalign.report.text import percent
from fedalign.runs.record import Run

FIGURES = {"mean": "Mean", "worst": "Worst", "p10": "10th percentile", "std": "Standard deviation"}
MEANING = (
    "Each client is scored on its own test examples, with the model that it would hold. Every client counts the "
    "same, and one with no test example is left out."
)
_MOST_POINTS = 200


def add_by_client(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    page.section("By client", MEANING)
    rows = [
        [label, *(percent(latest(run, f"client_accuracy.{key}")) for key in FIGURES)]
        for run, label in zip(runs, labels, strict=True)
    ]
    sizes = [size for run in runs for size in last_row_with(run, "by_client").get("by_client", {}).get("examples", [])]
    caption = f"The smallest client has {min(sizes):,} test examples, and few make a noisy score." if sizes else ""
    page.table(["Run", *FIGURES.values()], rows, caption, title="As last measured")
    if chart := spread_chart([Series(label, [run]) for label, run in zip(labels, runs, strict=True)]):
        page.chart(chart)


def spread_chart(series: Sequence[Series]) -> Chart | None:
    """The clients' last accuracies in rising order. None if no run has them."""
    caption = "In the last round, from the worst client to the best. A flat line means that all are served alike."
    chart = Chart("Each client's accuracy", caption, "Rank among the clients (percentile)", "Accuracy", percent=True)
    for index, entry in enumerate(series):
        seeds = [scores for run in entry.runs if (scores := _last_scores(run))]
        if seeds:
            ranks = np.linspace(0, 100, min(_MOST_POINTS, max(map(len, seeds))))
            values = np.array([np.percentile(scores, ranks) for scores in seeds])
            band = (values.min(0), values.max(0)) if len(seeds) > 1 else None
            label = entry.label if len(series) > 1 else None
            chart.line(ranks, values.mean(0), label, colour=colour(index), dash=dash(index), band=band)
    return chart if chart.axes.lines else None


def _last_scores(run: Run) -> list[float]:
    return run.metrics[-1].get("by_client", {}).get("accuracy", []) if run.metrics else []
