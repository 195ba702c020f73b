"""What pages say of differential privacy."""

from collections.abc import Sequence

import numpy as np

from fedalign.report.chart import Chart, colour, dash
from fedalign.report.panels import MAX_POINTS, Series
from fedalign.report.series import by_round, judged_path
from fedalign.runs.metrics import Metric

COVERS = (
    "ε bounds what the global models reveal of any one client. It does not cover the clients' own metrics, the "
    "barriers, or tuning, and the noise is seeded, which suits only a simulation."
)


def epsilon_chart(series: Sequence[Series], score: Metric) -> Chart | None:
    """`score` by the ε spent so far. None if no run is private."""
    caption = "ε grows with every round. A line further to the left learns more for the same loss of privacy."
    chart = Chart(f"{score.label} against ε", caption, "ε spent", score.label, percent=score.format.is_share)
    private = [any(run.config.privacy.is_on for run in entry.runs) for entry in series]
    for index, entry in enumerate(series if any(private) else ()):
        scores = [by_round(run, judged_path(run, score.path)) for run in entry.runs]
        if not scores or not (rounds := sorted(set.intersection(*map(set, scores)))):
            continue
        rounds = rounds[::-1][:: -(-len(rounds) // MAX_POINTS)][::-1]
        values = np.array([[one[number] for number in rounds] for one in scores])
        if private[index]:
            # ε follows from the settings, so every seed has the same.
            spent, band = by_round(entry.runs[0], "epsilon"), (values.min(0), values.max(0)) if scores[1:] else None
            x = [spent[number] for number in rounds]
            chart.line(x, values.mean(0), entry.label, colour=colour(index), dash=dash(index), band=band)
        else:
            chart.axes.axhline(values[:, -1].mean(), color=colour(index), linestyle="dotted", linewidth=1.4)
            chart.key(f"{entry.label}: no privacy, last round", colour(index), "dotted")
    return chart if chart.keys else None
