"""Draw curves by round, by task or against simulated time, for one run, several runs or several seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedalign.report.chart import DASHES, GREY, Chart, colour, dash
from fedalign.report.panels import Panel
from fedalign.report.series import by_round, by_task, final, finished_tasks, is_gossip
from fedalign.runs.metrics import Metric
from fedalign.runs.record import RunRecord

MAX_POINTS = 1_000
_MOST_RANKS = 200
_PER_TASK = {"end": "Taken at each task's end.", "sum": "Summed over each task.", "mean": "Averaged within each task."}
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
# Beyond this ratio between the runs' lengths, the short runs would be crowded at the left of a linear axis.
_LOG_RATIO = 8

Curve = dict[int, float]


@dataclass(frozen=True)
class Series:
    """Runs drawn as one line: their mean, with their range as a band."""

    label: str
    runs: Sequence[RunRecord]


def drawn_by_task(series: Sequence[Series]) -> bool:
    """Whether every run has finished several tasks. Otherwise the x axis counts rounds."""
    return min((finished_tasks(run) for entry in series for run in entry.runs), default=0) > 1


def draw_panel(
    panel: Panel, series: Sequence[Series], *, first_line_only: bool = False, by_time: bool = False
) -> Chart | None:
    """Draw `panel`, unless no run measured it, it is zero throughout, or no line would have two points.

    `first_line_only` is for comparisons, which draw one line for each arm. `by_time` draws against the simulated clock.
    """
    everyone = [run for entry in series for run in entry.runs]
    if panel.needs and not any(by_round(run, panel.needs) for run in everyone):
        return None
    tasks = drawn_by_task(series) and not by_time

    def read(run: RunRecord, path: str) -> Curve:
        if by_time and final(run, "clock") is None:
            return {}
        return by_task(run, path, panel.per_task) if tasks else by_round(run, path)

    lines: dict[str, list[list[Curve]]] = {}
    for path, name in panel.lines.items():
        values = [[read(run, path) for run in entry.runs] for entry in series]
        # The global model is the clients' average, unless another aggregator made it.
        repeated = path.startswith("barrier.global_model") and values == lines.get("their average")
        if any(map(any, values)) and not repeated and not (first_line_only and lines):
            lines[_scored_on(series) if name == "test" else name] = values
    drawn = [run for values in lines.values() for runs in values for run in runs]
    if panel.needs_all_lines and len(lines) < len(panel.lines):
        return None
    # The figures of a single round are in the tables.
    if all(len(run) < 2 for run in drawn) or not any(value for run in drawn for value in run.values()):
        return None
    caption = panel.caption
    if tasks:
        caption += f" {_PER_TASK[panel.per_task]}"
    if any(len(run) > MAX_POINTS for run in drawn):
        caption += f" Neighbouring points are averaged, to draw at most {MAX_POINTS:,}."
    unit, clocks = _clocks(series) if by_time else ("", [None] * len(series))
    if by_time and len(everyone) > len(series):
        caption += " Each round is drawn at the geometric mean of the seeds' times."
    may_stop = len(everyone) > len(series) and not by_time and any(run.config.eval.patience for run in everyone)
    if may_stop:
        caption += " A seed that stopped early keeps its last value."
    title = f"{panel.title} against time" if by_time else panel.title
    xlabel = f"Simulated {unit}" if by_time else "Task" if tasks else "Round"
    chart = Chart(title, caption, xlabel, panel.ylabel, percent=panel.percent, whole_x=not by_time)
    alone = len(series) == 1 and not first_line_only
    for position, (name, values) in enumerate(lines.items()):
        for index, (entry, runs) in enumerate(zip(series, values, strict=True)):
            runs = _held(runs) if may_stop else runs
            if alone:
                _draw(chart, runs, name or None, colour(position), dash(position), clocks[index])
            else:
                style = dash(position if len(lines) > 1 else index)
                _draw(chart, runs, None, colour(index), style, clocks[index])
                if any(runs):
                    chart.key(entry.label, colour(index), style if len(lines) == 1 else DASHES[0])
    for position, name in enumerate(lines):
        if name and not alone and len(lines) > 1:
            chart.key(name, GREY, dash(position))
        elif name and not alone:
            chart.title += f": {name}"
            # A PDF has no title, so its axis must say which line it draws.
            if name != "test":
                chart.axes.set_ylabel(f"{panel.ylabel}, {name}")
    ends = [max(np.asarray(line.get_xdata())) for line in chart.axes.lines]
    if by_time and ends and max(ends) > _LOG_RATIO * min(ends):
        chart.log_x()
    if panel.signed:
        chart.zero_line()
    return chart


def _held(runs: list[Curve]) -> list[Curve]:
    """`runs`, each with its last value at the steps that only longer runs reached."""
    steps = set().union(*runs)
    return [
        run | {step: run[end] for step in steps if step > end} if (end := max(run, default=0)) else run for run in runs
    ]


def _clocks(series: Sequence[Series]) -> tuple[str, list[Curve | None]]:
    """A unit of time, and for each of `series` the time of each round. Seeds differ by factors, as devices do."""
    clocks = []
    for entry in series:
        seeds = [by_round(run, "clock") for run in entry.runs] or [{}]
        rounds = set.intersection(*map(set, seeds))
        clocks.append({at: math.prod(seed[at] ** (1 / len(seeds)) for seed in seeds) for at in rounds})
    end = max(max(clock.values(), default=0) for clock in clocks)
    unit = next((name for name, length in _TIME_UNITS.items() if end > 3 * length), "seconds")
    return unit, [{at: time / _TIME_UNITS[unit] for at, time in clock.items()} for clock in clocks]


def _scored_on(series: Sequence[Series]) -> str:
    if all(is_gossip(run) for entry in series for run in entry.runs):
        return "the nodes' own models"
    kinds = {run.config.scores_training_set for entry in series for run in entry.runs}
    return " or ".join("training set" if on_training else "test" for on_training in sorted(kinds))


def _draw(chart: Chart, runs: Sequence[Curve], label: str | None, colour: str, dash: str, clock: Curve | None) -> None:
    # Only steps that every seed measured, so that the mean never changes its members.
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    if not steps:
        return
    values = np.array([[run[step] for step in steps] for run in runs], dtype=float)
    places = [clock[step] for step in steps] if clock else steps
    x, mean, low, high = map(_thinned, (np.array(places), values.mean(0), values.min(0), values.max(0)))
    chart.line(x, mean, label, colour=colour, dash=dash, band=(low, high) if len(runs) > 1 else None)


def _thinned(values: np.ndarray) -> np.ndarray:
    starts = np.arange(0, len(values), -(-len(values) // MAX_POINTS))
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


def spread_chart(series: Sequence[Series], score: Metric) -> Chart | None:
    """The clients' last values of `score`, from the worst to the best. None if no run has them."""
    caption = "In the last round, from the worst client to the best. A flat line means that all are served alike."
    xlabel = "Rank among the clients (percentile)"
    chart = Chart(f"Each client's {score.noun}", caption, xlabel, score.label, percent=score.format.is_share)
    for index, entry in enumerate(series):
        seeds = [scores for run in entry.runs if (scores := _last_scores(run, score))]
        if seeds:
            ranks = np.linspace(0, 100, min(_MOST_RANKS, max(map(len, seeds))))
            values = np.array([np.percentile(scores, ranks[:: score.sign]) for scores in seeds])
            band = (values.min(0), values.max(0)) if len(seeds) > 1 else None
            label = entry.label if len(series) > 1 else None
            chart.line(ranks, values.mean(0), label, colour=colour(index), dash=dash(index), band=band)
    return chart if chart.axes.lines else None


def _last_scores(run: RunRecord, score: Metric) -> list[float]:
    values = run.metrics[-1].get("by_client", {}).get(score.path, []) if run.metrics else []
    return [value for value in values if value is not None]


def epsilon_chart(series: Sequence[Series], score: Metric) -> Chart | None:
    """Draw `score` against the ε spent so far. None unless some run is private, and was scored more than once."""
    caption = "ε grows with every round. A line further to the left learns more for the same loss of privacy."
    chart = Chart(f"{score.label} against ε", caption, "ε spent", score.label, percent=score.format.is_share)
    private = [any(run.config.privacy.is_on for run in entry.runs) for entry in series]
    for index, entry in enumerate(series if any(private) else ()):
        scores = [by_round(run, score.path) for run in entry.runs]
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
    has_curve = any(len(by_round(run, score.path)) > 1 for entry in series for run in entry.runs)
    return chart if chart.keys and has_curve else None
