"""The curves that reports draw by round or by task, for one run, several runs or several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedalign.report.chart import DASHES, GREY, Chart, colour, dash
from fedalign.report.series import PerTask, by_round, by_task, finished_tasks
from fedalign.runs.metrics import BY_PATH, METRICS, SCORES, Metric, client_metrics
from fedalign.runs.record import RunRecord

MAX_POINTS = 1_000
_MOST_RANKS = 200
_PER_TASK = {"end": "Taken at each task's end.", "sum": "Summed over each task.", "mean": "Averaged within each task."}


@dataclass(frozen=True)
class Series:
    """Runs drawn as one line: their mean, with their range as a band."""

    label: str
    runs: Sequence[RunRecord]


@dataclass(frozen=True)
class Panel:
    """One chart by round or by task.

    `lines` maps a path in the metrics to its name in the legend. Comparisons show the panels that are `compared`.
    """

    name: str
    section: str
    title: str
    ylabel: str
    lines: dict[str, str]
    caption: str
    percent: bool = False
    signed: bool = False
    per_task: PerTask = "mean"
    compared: bool = False
    needs_all_lines: bool = False


def _panel(
    name: str,
    section: str,
    lines: str | Mapping[str, str],
    caption: str,
    ylabel: str = "",
    title: str = "",
    **look: Any,
) -> Panel:
    """A panel of one metric, or of several with their legends. The first metric gives the format and default labels."""
    legends = {lines: ""} if isinstance(lines, str) else lines
    first, paths = METRICS[next(iter(legends))], {METRICS[one].path: legend for one, legend in legends.items()}
    words = title or first.label, ylabel or first.label
    return Panel(name, section, *words, paths, caption, first.format.is_share, per_task=first.per_task, **look)


def _splits(name: str) -> dict[str, str]:
    return {name: "test", f"validation_{name}": "validation", f"ema_{name}": "moving average"}


def _score_panel(score: Metric) -> Panel:
    lines = _splits(score.name) | {f"ema_validation_{score.name}": "moving average, validation"}
    caption = f"The {score.noun} before any reset. {str(score.better).capitalize()} is better."
    return _panel(score.name, "Accuracy", lines, caption, compared=True)


def _client_panel(name: str, score: Metric) -> Panel:
    mean, worst, tail, _ = client_metrics(score)
    lines = {one.name: one.noun for one in (mean, tail, worst)}
    caption = f"Each client's {score.noun} on its own test examples."
    return _panel(name, "By client", lines, caption, score.label, f"{score.label} by client", compared=True)


def _models(score: str) -> dict[str, str]:
    legends = {"client": "local models", "mean_model": "their average", "global_model": "global model"}
    return {f"{kind}_{score}": legend for kind, legend in legends.items()}


def _paths(quantity: str) -> dict[str, str]:
    legends = {"pair": "client to client", "aligned": "client to client, aligned", "global": "client to global"}
    return {f"{kind}_{quantity}": legend for kind, legend in legends.items()}


PANELS = (
    *(_score_panel(METRICS[name]) for name in ("accuracy", "rmse", "mae", "r2")),
    _panel("loss", "Accuracy", {"loss": "test", "train_loss": "clients' training", "ema_loss": "moving average"},
           "Lower is better. A test loss that turns upwards is a sign of overfitting, or of too high a rate.",
           compared=True),
    _panel("perplexity", "Accuracy", _splits("perplexity"),
           "e to the power of the mean loss of a token. Lower is better.", compared=True),
    _client_panel("by-client", METRICS["accuracy"]),
    _client_panel("rmse-by-client", METRICS["rmse"]),
    _panel("online-accuracy", "Tasks", "online_accuracy",
           "Accuracy on each training batch before its step. A fall over tasks means that learning is slowing down.",
           "Accuracy", compared=True),
    _panel("forgetting", "Tasks", "earlier_tasks_accuracy",
           "Accuracy on the tasks just before the current one. The further below the task's own, the more is "
           "forgotten.", title="Forgetting", compared=True),
    _panel("rmse-forgetting", "Tasks", "earlier_tasks_rmse",
           "RMSE on the tasks just before the current one. The further above the task's own, the more is forgotten.",
           title="Forgetting", compared=True),
    _panel("clip", "Adaptive clip", "clip",
           "The largest norm that a client's update may have. The noise grows with it.", "L2 norm"),
    _panel("clipped", "Privacy", "clipped", "The share of a round's clients whose update was scaled down to the clip.",
           "Share of clients"),
    _panel("fusion-loss-barrier", "Barriers", "fusion_loss_barrier",
           "The averaged model's loss minus the clients' mean loss. Below zero, the average beats its clients.",
           "Loss barrier", "Fusion barrier in loss", signed=True, compared=True),
    _panel("fusion-accuracy-barrier", "Barriers", "fusion_accuracy_barrier",
           "The share of the clients' mean accuracy that averaging loses. Below zero, averaging gains.",
           "Accuracy barrier", "Fusion barrier in accuracy", signed=True),
    _panel("client-accuracy", "Barriers", _models("accuracy"),
           "Local models are the clients' after their training. Where their accuracy is poor, a negative fusion "
           "barrier says little about alignment.", "Accuracy", "Accuracy on the barrier's examples", compared=True),
    _panel("client-loss", "Barriers", _models("loss"),
           "Local models are the clients' after their training. Where their loss is high, a negative fusion "
           "barrier says little about alignment.", "Loss", "Loss on the barrier's examples", compared=True),
    _panel("client-distance", "Barriers", "client_distance",
           "The root mean square of their L2 distances. A lower rate or a mask shrinks it, and the barriers with it.",
           "Distance", "The clients' distance from the global model"),
    _panel("path-loss-barrier", "Barriers", _paths("loss_barrier"),
           "The most that the loss rises above the chord between two models, averaged over the sampled paths. "
           "Zero means that they are linearly connected.",
           "Loss barrier", "Path barriers in loss", signed=True, compared=True),
    _panel("path-accuracy-barrier", "Barriers", _paths("accuracy_barrier"),
           "The largest share of the chord's accuracy that is lost along a path. It is never negative.",
           "Accuracy barrier", "Path barriers in accuracy", signed=True),
    _panel("midpoint-gap", "Barriers", _paths("midpoint_loss_gap"),
           "Unlike a path barrier this is signed: below zero, the midpoint is better than the mean of the two ends.",
           "Loss above the chord", "Loss gap at the midpoint", signed=True, compared=True),
    _panel("units-moved", "Alignment", "units_moved",
           "The share of hidden units that weight matching moves between two clients. Zero means that they are "
           "aligned.", "Share of units", signed=True, compared=True),
    _panel("calibrated-barrier", "Alignment",
           {"calibrated_loss_barrier": "barrier", "calibrated_midpoint_loss_gap": "midpoint gap"},
           "Every point of the path is calibrated first. Above zero, mixing two clients costs something that no "
           "temperature or class bias can mend.",
           "Loss above the chord", "Calibrated loss between clients", signed=True, compared=True),
    _panel("calibrated-fusion", "Alignment",
           {"calibrated_fusion_loss_barrier": "calibrated", "fusion_loss_barrier": "raw"},
           "The distance between the two is what class bias and confidence add to the raw barrier.",
           "Loss barrier", "Fusion barrier, calibrated and raw", signed=True, needs_all_lines=True),
    _panel("dead-units", "Diagnostics", {"dead_share": "dead", "dormant_share": "dormant"},
           "Dead units fire on no example; dormant ones are far less active than their layer. Neither learns much.",
           "Share of units", "Dead and dormant units", signed=True, compared=True),
    _panel("weight-norm", "Diagnostics", "weight_norm",
           "As the weights grow, a step of the same size changes the model less.", "L2 norm"),
    _panel("gradient-norm", "Diagnostics", "gradient_norm",
           "The global model's gradient on training examples. If it fades while the error stays, learning has stalled.",
           "L2 norm"),
    _panel("update-norm", "Diagnostics", "update_norm", "How far a round moves the global model.", "L2 norm"),
    _panel("lora-error", "Diagnostics", "lora_error",
           "How far the new adapters are from the mean of the clients' products B·A. Zero means exact averaging.",
           "Share of the round's change", signed=True, compared=True),
    _panel("feature-rank", "Diagnostics", "feature_rank",
           "The directions that the last hidden layer's activations span. A fall means that features are collapsing.",
           "Effective rank", compared=True),
    _panel("curvature-rank", "Diagnostics", "curvature_rank",
           "The effective rank of the loss's Hessian. Fewer directions of curvature leave fewer ways to learn.",
           "Effective rank", compared=True),
    _panel("fisher-rank", "Diagnostics", "fisher_rank",
           "The rank of the per-example gradients, an estimate of the curvature rank that their number caps.",
           "Effective rank", compared=True),
    _panel("units-reset", "Diagnostics", "units_reset", "How many units the resets acted on.", "Units",
           signed=True, compared=True),
    _panel("loss-jump", "Diagnostics", "loss_jump",
           "What a reset costs at once. Zero means that it left the loss as it was.", "Loss after − before",
           signed=True),
)  # fmt: skip


def drawn_by_task(series: Sequence[Series]) -> bool:
    """Whether every run has finished several tasks. Otherwise the x axis counts rounds."""
    return min((finished_tasks(run) for entry in series for run in entry.runs), default=0) > 1


def draw_panel(panel: Panel, series: Sequence[Series], *, first_line_only: bool = False) -> Chart | None:
    """Draw `panel`, unless no run measured it, it is zero throughout, or it would hold one round of one run.

    `first_line_only` is for comparisons, which draw one line for each arm.
    """
    tasks, first = drawn_by_task(series), next(iter(panel.lines))
    needs = BY_PATH[first].needs if first in BY_PATH else ""
    if needs and not any(by_round(run, needs) for entry in series for run in entry.runs):
        return None

    def read(run: RunRecord, path: str) -> dict[int, float]:
        return by_task(run, path, panel.per_task) if tasks else by_round(run, path)

    lines: dict[str, list[list[dict[int, float]]]] = {}
    for path, name in panel.lines.items():
        values = [[read(run, path) for run in entry.runs] for entry in series]
        # The global model is the clients' average, unless another aggregator made it.
        repeated = path.startswith("barrier.global_model") and values == lines.get("their average")
        if any(map(any, values)) and not repeated and not (first_line_only and lines):
            lines[_scored_on(series) if name == "test" else name] = values
    if not lines or (panel.needs_all_lines and len(lines) < len(panel.lines)):
        return None
    drawn = [run for values in lines.values() for runs in values for run in runs]
    # One run's figures of a single round are in its tables.
    is_dot = len(series) == 1 and len(set().union(*drawn)) == 1 and panel.name not in SCORES
    if is_dot or not any(value for run in drawn for value in run.values()):
        return None
    caption = panel.caption
    if tasks:
        caption += f" {_PER_TASK[panel.per_task]}"
    if any(len(run) > MAX_POINTS for values in lines.values() for runs in values for run in runs):
        caption += f" Neighbouring points are averaged, to draw at most {MAX_POINTS:,}."
    chart = Chart(panel.title, caption, "Task" if tasks else "Round", panel.ylabel, percent=panel.percent, whole_x=True)
    alone = len(series) == 1 and not first_line_only
    steps = {step for values in lines.values() for runs in values for run in runs for step in run}
    shifts = np.zeros(len(series))
    if len(steps) == 1 and len(series) > 1:
        # On a single step the series would hide one another, so they stand side by side around its tick.
        (step,) = steps
        shifts = np.linspace(-0.5, 0.5, len(series) + 2)[1:-1]
        chart.axes.set(xlim=(step - 0.5, step + 0.5), xticks=[step])
    for position, (name, values) in enumerate(lines.items()):
        for index, (entry, runs) in enumerate(zip(series, values, strict=True)):
            if alone:
                _draw(chart, runs, name or None, colour(position), DASHES[position])
            else:
                style = DASHES[position] if len(lines) > 1 else dash(index)
                _draw(chart, runs, None, colour(index), style, shifts[index])
                if any(runs):
                    chart.key(entry.label, colour(index), style if len(lines) == 1 else DASHES[0])
    for position, name in enumerate(lines):
        if name and not alone and len(lines) > 1:
            chart.key(name, GREY, DASHES[position])
        elif name and not alone:
            chart.title += f": {name}"
    if panel.signed:
        chart.zero_line()
    return chart


def _scored_on(series: Sequence[Series]) -> str:
    kinds = {run.config.scores_training_set for entry in series for run in entry.runs}
    return " or ".join("training set" if on_training else "test" for on_training in sorted(kinds))


def _draw(
    chart: Chart, runs: Sequence[dict[int, float]], label: str | None, colour: str, dash: str, shift: float = 0.0
) -> None:
    # Only steps that every seed measured, so that the mean never changes its members.
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    if not steps:
        return
    values = np.array([[run[step] for step in steps] for run in runs], dtype=float)
    x, mean, low, high = map(_thinned, (np.array(steps), values.mean(0), values.min(0), values.max(0)))
    chart.line(x + shift, mean, label, colour=colour, dash=dash, band=(low, high) if len(runs) > 1 else None)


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
    """Draw `score` against the ε spent so far. None if no run is private and scored."""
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
    return chart if chart.keys else None
