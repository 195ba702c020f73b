"""The curves that reports draw by round or by task, for one run, several runs or several seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedalign.report.chart import DASHES, GREY, Chart, colour, dash
from fedalign.report.series import PerTask, by_round, by_task, finished_tasks, judged_path
from fedalign.runs.record import Run

MAX_POINTS = 1_000
_PER_TASK = {"end": "Taken at each task's end.", "sum": "Summed over each task.", "mean": "Averaged within each task."}


@dataclass(frozen=True)
class Series:
    """Runs drawn as one line: their mean, with their range as a band."""

    label: str
    runs: Sequence[Run]


@dataclass(frozen=True)
class Panel:
    """`lines` maps a path in the metrics to its name in the legend. Comparisons show the panels that are `compared`."""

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


PANELS = (
    Panel("accuracy", "Accuracy", "Accuracy", "Accuracy",
          {"accuracy": "test", "validation_accuracy": "validation", "ema_accuracy": "moving average",
           "ema_validation_accuracy": "moving average, validation"},
          "The global model's accuracy, before any reset. Higher is better.",
          percent=True, per_task="end", compared=True),
    Panel("loss", "Accuracy", "Loss", "Loss",
          {"loss": "test", "train_loss": "clients' training", "ema_loss": "moving average"},
          "Lower is better. A test loss that turns upwards is a sign of overfitting, or of too high a rate.",
          compared=True),
    Panel("perplexity", "Accuracy", "Perplexity", "Perplexity",
          {"perplexity": "test", "validation_perplexity": "validation", "ema_perplexity": "moving average"},
          "e to the power of the mean loss of a token. Lower is better.", per_task="end", compared=True),
    Panel("by-client", "By client", "Accuracy by client", "Accuracy",
          {"client_accuracy.mean": "mean", "client_accuracy.p10": "10th percentile", "client_accuracy.worst": "worst"},
          "Each client's accuracy on its own test examples.", percent=True, per_task="end", compared=True),
    Panel("online-accuracy", "Tasks", "Online accuracy", "Accuracy", {"online_accuracy": ""},
          "Accuracy on each training batch before its step. A fall over tasks means that learning is slowing down.",
          percent=True, compared=True),
    Panel("forgetting", "Tasks", "Forgetting", "Accuracy on earlier tasks", {"earlier_accuracy": ""},
          "Accuracy on the tasks just before the current one. The further below the task's own, the more is forgotten.",
          percent=True, per_task="end", compared=True),
    Panel("fusion-loss-barrier", "Barriers", "Fusion barrier in loss", "Loss barrier", {"barrier.fusion.loss": ""},
          "The averaged model's loss minus the clients' mean loss. Below zero, the average beats its clients.",
          signed=True, compared=True),
    Panel("fusion-accuracy-barrier", "Barriers", "Fusion barrier in accuracy", "Accuracy barrier",
          {"barrier.fusion.accuracy": ""},
          "The share of the clients' mean accuracy that averaging loses. Below zero, averaging gains.",
          percent=True, signed=True),
    Panel("client-accuracy", "Barriers", "Accuracy on the barrier's examples", "Accuracy",
          {"barrier.clients.accuracy": "local models", "barrier.mean_model.accuracy": "their average",
           "barrier.global_model.accuracy": "global model"},
          "Local models are the clients' after their training. Where their accuracy is poor, a negative fusion "
          "barrier says little about alignment.",
          percent=True, compared=True),
    Panel("client-distance", "Barriers", "The clients' distance from the global model", "Distance",
          {"barrier.clients.distance": ""},
          "The root mean square of their L2 distances. A lower rate or a mask shrinks it, and the barriers with it."),
    Panel("path-loss-barrier", "Barriers", "Path barriers in loss", "Loss barrier",
          {"barrier.pairs.loss": "client to client", "barrier.aligned.loss": "client to client, aligned",
           "barrier.to_global.loss": "client to global"},
          "The most that the loss rises above the chord between two models, averaged over the sampled paths. "
          "Zero means that they are linearly connected.",
          signed=True, compared=True),
    Panel("path-accuracy-barrier", "Barriers", "Path barriers in accuracy", "Accuracy barrier",
          {"barrier.pairs.accuracy": "client to client", "barrier.aligned.accuracy": "client to client, aligned",
           "barrier.to_global.accuracy": "client to global"},
          "The largest share of the chord's accuracy that is lost along a path. It is never negative.",
          percent=True, signed=True),
    Panel("midpoint-gap", "Barriers", "Loss gap at the midpoint", "Loss above the chord",
          {"barrier.pairs.midpoint_loss_gap": "client to client",
           "barrier.aligned.midpoint_loss_gap": "client to client, aligned",
           "barrier.to_global.midpoint_loss_gap": "client to global"},
          "Unlike a path barrier this is signed: below zero, the midpoint is better than the mean of the two ends.",
          signed=True, compared=True),
    Panel("units-moved", "Alignment", "Units moved", "Share of units", {"barrier.units_moved.share": ""},
          "The share of hidden units that weight matching moves between two clients. Zero means that they are aligned.",
          percent=True, signed=True, compared=True),
    Panel("calibrated-barrier", "Alignment", "Calibrated loss between clients", "Loss above the chord",
          {"barrier.calibrated.loss": "barrier", "barrier.calibrated.midpoint_loss_gap": "midpoint gap"},
          "Every point of the path is calibrated first. Above zero, mixing two clients costs something that no "
          "temperature or class bias can mend.",
          signed=True, compared=True),
    Panel("calibrated-fusion", "Alignment", "Fusion barrier, calibrated and raw", "Loss barrier",
          {"barrier.calibrated_fusion.loss": "calibrated", "barrier.fusion.loss": "raw"},
          "The distance between the two is what class bias and confidence add to the raw barrier.",
          signed=True, needs_all_lines=True),
    Panel("dead-units", "Diagnostics", "Dead and dormant units", "Share of units",
          {"diagnostics.dead": "dead", "diagnostics.dormant": "dormant"},
          "Dead units fire on no example; dormant ones are far less active than their layer. Neither learns much.",
          percent=True, signed=True, compared=True),
    Panel("weight-norm", "Diagnostics", "Weight norm", "L2 norm", {"diagnostics.weight_norm": ""},
          "As the weights grow, a step of the same size changes the model less."),
    Panel("gradient-norm", "Diagnostics", "Gradient norm", "L2 norm", {"diagnostics.gradient_norm": ""},
          "The global model's gradient on training examples. If it fades while the error stays, learning has stalled."),
    Panel("update-norm", "Diagnostics", "Update norm", "L2 norm", {"update_norm": ""},
          "How far a round moves the global model."),
    Panel("feature-rank", "Diagnostics", "Feature rank", "Effective rank", {"diagnostics.feature_rank": ""},
          "The directions that the last hidden layer's activations span. A fall means that features are collapsing.",
          compared=True),
    Panel("curvature-rank", "Diagnostics", "Curvature rank", "Effective rank", {"diagnostics.curvature_rank": ""},
          "The effective rank of the loss's Hessian. Fewer directions of curvature leave fewer ways to learn.",
          compared=True),
    Panel("fisher-rank", "Diagnostics", "Fisher rank", "Effective rank", {"diagnostics.fisher_rank": ""},
          "The rank of the per-example gradients, an estimate of the curvature rank that their number caps.",
          compared=True),
    Panel("units-reset", "Diagnostics", "Units reset", "Units", {"units_reset": ""},
          "How many units the resets acted on.", signed=True, per_task="sum", compared=True),
    Panel("loss-jump", "Diagnostics", "Loss jump at a reset", "Loss after − before", {"reset.loss_jump": ""},
          "What a reset costs at once. Zero means that it left the loss as it was.", signed=True),
)  # fmt: skip


def drawn_by_task(series: Sequence[Series]) -> bool:
    """One task, or a run with no stream among the others, is drawn by round."""
    return min((finished_tasks(run) for entry in series for run in entry.runs), default=0) > 1


def draw_panel(panel: Panel, series: Sequence[Series], *, first_line_only: bool = False) -> Chart | None:
    """None if it has nothing to show: no run measured it, it is zero throughout, or it would be a single dot.

    `first_line_only` is for comparisons, in which a run's moving average stands in for its global model.
    """
    tasks = drawn_by_task(series)

    def read(run: Run, path: str) -> dict[int, float]:
        path = judged_path(run, path) if first_line_only else path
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
    is_dot = sum(map(len, drawn)) == 1 and panel.name != "accuracy"
    if is_dot or not any(value for run in drawn for value in run.values()):
        return None
    caption, first = panel.caption, next(iter(panel.lines))
    if first_line_only and any(judged_path(run, first) != first for entry in series for run in entry.runs):
        caption += " An arm with eval.ema is drawn by its moving average."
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
