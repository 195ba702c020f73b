"""The part of a page that shows how each client fares on its own test examples."""

from collections.abc import Sequence

import numpy as np

from fedalign.report.chart import Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.panels import Series
from fedalign.report.series import last_row_with, latest, main_scores
from fedalign.runs.metrics import Metric, client_metrics
from fedalign.runs.record import Run

MEANING = (
    "Each client is scored on its own test examples, with the model that it would hold. Every client counts the "
    "same, and one with no test example is left out."
)
_MOST_POINTS = 200


def add_by_client(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    page.section("By client", MEANING)
    for score in main_scores(runs):
        chosen = {label: run for label, run in zip(labels, runs, strict=True) if main_scores([run]) == [score]}
        columns = client_metrics(score)
        rows = [[label, *(one.format.text(latest(run, one.path)) for one in columns)] for label, run in chosen.items()]
        lines = [last_row_with(run, "by_client") for run in chosen.values()]
        sizes = [size for line in lines for size in line.get("by_client", {}).get("examples", [])]
        caption = f"The smallest client has {min(sizes):,} test examples, and few make a noisy score." if sizes else ""
        title = "As last measured" if score.format.is_share else f"{score.label}, as last measured"
        page.table(["Run", *(one.label for one in columns)], rows, caption, title=title)
        if chart := spread_chart([Series(label, [run]) for label, run in chosen.items()], score):
            page.chart(chart)


def spread_chart(series: Sequence[Series], score: Metric) -> Chart | None:
    """The clients' last values of `score`, from the worst to the best. None if no run has them."""
    caption = "In the last round, from the worst client to the best. A flat line means that all are served alike."
    xlabel = "Rank among the clients (percentile)"
    chart = Chart(f"Each client's {score.noun}", caption, xlabel, score.label, percent=score.format.is_share)
    for index, entry in enumerate(series):
        seeds = [scores for run in entry.runs if (scores := _last_scores(run, score))]
        if seeds:
            ranks = np.linspace(0, 100, min(_MOST_POINTS, max(map(len, seeds))))
            values = np.array([np.percentile(scores, ranks[:: score.sign]) for scores in seeds])
            band = (values.min(0), values.max(0)) if len(seeds) > 1 else None
            label = entry.label if len(series) > 1 else None
            chart.line(ranks, values.mean(0), label, colour=colour(index), dash=dash(index), band=band)
    return chart if chart.axes.lines else None


def _last_scores(run: Run, score: Metric) -> list[float]:
    values = run.metrics[-1].get("by_client", {}).get(score.path, []) if run.metrics else []
    return [value for value in values if value is not None]
