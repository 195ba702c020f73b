"""Which curves reports draw, and the sentence that says how to read each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedalign.report.series import PerTask, all_metrics, all_scores, main_scores
from fedalign.runs.metrics import METRICS, Metric, client_metrics
from fedalign.runs.record import RunRecord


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
    needs: str = ""


def _panel(
    name: str,
    section: str,
    lines: str | Mapping[str, str],
    caption: str,
    ylabel: str = "",
    title: str = "",
    table: Mapping[str, Metric] = METRICS,
    **look: Any,
) -> Panel:
    """A panel of one metric, or of several with their legends. The first metric gives the format and default labels."""
    legends = {lines: ""} if isinstance(lines, str) else lines
    first, paths = table[next(iter(legends))], {table[one].path: legend for one, legend in legends.items()}
    words = title or first.label, ylabel or first.label
    look |= {"per_task": first.per_task, "needs": first.needs}
    return Panel(name, section, *words, paths, caption, first.format.is_share, **look)


def _of_score(score: Metric, name: str, section: str, title: str, lines: dict[str, str], caption: str) -> Panel:
    look: dict[str, Any] = {"percent": score.format.is_share, "per_task": score.per_task, "compared": True}
    return Panel(name, section, title, score.label, lines, caption, **look)


def score_panel(score: Metric) -> Panel:
    legends = {"": "test", "validation_": "validation", "ema_": "moving average"}
    legends |= {"ema_validation_": "moving average, validation", "average_": "the nodes' average"}
    lines = {prefix + score.path: legend for prefix, legend in legends.items()}
    if score.name == "loss":
        lines["train_loss"] = "clients' training"
    return _of_score(score, score.name, "Scores", score.label, lines, f"{str(score.better).capitalize()} is better.")


def _client_panel(score: Metric) -> Panel:
    mean, worst, tail, _ = client_metrics(score)
    name = "by-client" if score.name == "accuracy" else f"{score.name}-by-client"
    lines = {one.path: one.noun for one in (mean, tail, worst)}
    caption = f"Each client's {score.noun} on its own test examples."
    title = f"{score.label} by client"
    return replace(_of_score(score, name, "By client", title, lines, caption), ylabel=title)


def _main_score_panels(score: Metric, table: Mapping[str, Metric]) -> Iterator[Panel]:
    lines = {f"unseen_{score.path}": "unseen clients", f"seen_{score.path}": "seen clients"}
    caption = "Unseen clients appear only in the test data, so no model has trained on them."
    yield _of_score(score, "unseen", "Unseen clients", score.label, lines, caption)
    name = "forgetting" if score.name == "accuracy" else f"{score.name}-forgetting"
    side = "below" if score.better == "higher" else "above"
    caption = (
        f"{score.label} on the tasks just before the current one. The further {side} the task's own, the more is "
        "forgotten."
    )
    yield _panel(name, "Tasks", f"earlier_tasks_{score.name}", caption, "", "Forgetting", table, compared=True)


def _barrier_panels(score: Metric, table: Mapping[str, Metric]) -> Iterator[Panel]:
    """For a score of `eval.metrics`, whose barriers are in its own units."""
    name, noun, ylabel = score.name, score.noun, f"{score.label} barrier"
    caption = f"How much worse the averaged model's {noun} is than the clients' mean. Below zero, averaging gains."
    words = caption, ylabel, f"Fusion barrier in {noun}"
    yield _panel(f"fusion-{name}-barrier", "Barriers", f"fusion_{name}_barrier", *words, table, signed=True)
    words = f"The most by which {noun} is worse than the chord along a path.", ylabel, f"Path barriers in {noun}"
    yield _panel(f"path-{name}-barrier", "Barriers", _paths(f"{name}_barrier"), *words, table, signed=True)


def _models(score: str) -> dict[str, str]:
    legends = {"client": "local models", "mean_model": "their average", "global_model": "global model"}
    return {f"{kind}_{score}": legend for kind, legend in legends.items()}


def _paths(quantity: str) -> dict[str, str]:
    legends = {"pair": "client to client", "aligned": "client to client, aligned", "global": "client to global"}
    return {f"{kind}_{quantity}": legend for kind, legend in legends.items()}


_LOSS_PANELS = {
    "loss": replace(
        score_panel(METRICS["loss"]),
        caption="Lower is better. A test loss that turns upwards is a sign of overfitting, or of too high a rate.",
    ),
    "perplexity": replace(
        score_panel(METRICS["perplexity"]), caption="e to the power of the mean loss of a token. Lower is better."
    ),
}

PANELS = (
    _panel("staleness", "Clock", {"staleness": "mean", "max_staleness": "largest"},
           "The server's steps between a client's download and the use of its update. A staler update counts less.",
           "Staleness in steps", signed=True, compared=True),
    _panel("node-distance", "Gossip", "node_distance",
           "The mean L2 distance, after mixing. Zero means that the nodes agree.", "Distance from the average",
           compared=True),
    _panel("online-accuracy", "Tasks", "online_accuracy",
           "Accuracy on each training batch before its step. A fall over tasks means that learning is slowing down.",
           compared=True),
    _panel("clip", "Adaptive clip", "clip",
           "The largest norm that a client's update may have. The noise grows with it.", "L2 norm"),
    _panel("clipped", "Privacy", "clipped", "The share of a round's clients whose update was scaled down to the clip.",
           "Share of clients"),
    _panel("fusion-loss-barrier", "Barriers", "fusion_loss_barrier",
           "The averaged model's loss minus the clients' mean loss. Below zero, the average beats its clients.",
           "Fusion loss barrier", "Fusion barrier in loss", signed=True, compared=True),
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
           "Midpoint gap", "Loss gap at the midpoint", signed=True, compared=True),
    _panel("units-moved", "Alignment", "units_moved",
           "The share of hidden units that weight matching moves between two clients. Zero means that they are "
           "aligned.", signed=True, compared=True),
    _panel("calibrated-barrier", "Alignment",
           {"calibrated_loss_barrier": "barrier", "calibrated_midpoint_loss_gap": "midpoint gap"},
           "Every point of the path is calibrated first. Above zero, mixing two clients costs something that no "
           "temperature or class bias can mend.",
           "Calibrated loss", "Calibrated loss between clients", signed=True, compared=True),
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
           "How far the new adapters are from the mean of the clients' products B·A. "
           "It is a share of the round's change, and zero means exact averaging.",
           "LoRA averaging error", signed=True, compared=True),
    _panel("feature-rank", "Diagnostics", "feature_rank",
           "The directions that the last hidden layer's activations span. A fall means that features are collapsing.",
           compared=True),
    _panel("curvature-rank", "Diagnostics", "curvature_rank",
           "The effective rank of the loss's Hessian. Fewer directions of curvature leave fewer ways to learn.",
           compared=True),
    _panel("fisher-rank", "Diagnostics", "fisher_rank",
           "The rank of the per-example gradients, an estimate of the curvature rank that their number caps.",
           compared=True),
    _panel("units-reset", "Diagnostics", "units_reset", "How many units the resets acted on.", "Units",
           signed=True, compared=True),
    _panel("loss-jump", "Diagnostics", "loss_jump",
           "What a reset costs at once. Zero means that it left the loss as it was.", "Loss after − before",
           signed=True),
)  # fmt: skip


def panels_for(runs: Sequence[RunRecord]) -> list[Panel]:
    """The panels of the scores of `runs`, and then those that any run may have."""
    table, mains = all_metrics(runs), main_scores(runs)
    scores = [score for score in all_scores(runs) if score.name not in _LOSS_PANELS]
    panels = [*map(score_panel, dict.fromkeys([*mains, *scores]))]
    panels += [panel for name, panel in _LOSS_PANELS.items() if all(score.name != name for score in mains)]
    panels += map(_client_panel, dict.fromkeys([*mains, *scores]))
    panels += [panel for score in mains for panel in _main_score_panels(score, table)]
    asked = [score for score in scores if score.name != "accuracy" and f"fusion_{score.name}_barrier" in table]
    return [*panels, *PANELS, *(panel for score in asked for panel in _barrier_panels(score, table))]
