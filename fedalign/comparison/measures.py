"""The figures that sum up a run."""

from statistics import fmean

from fedalign.report.series import (
    by_round,
    by_task,
    bytes_sent,
    finished_tasks,
    judged_path,
    last_moved,
    latest,
    lookup,
)
from fedalign.report.window import Window
from fedalign.runs.record import Run

MOVED_IN = "units_moved."
"""Followed by a layer's name, the measure of the units moved in it."""
# Each from the last round that measured it.
_LATEST = {
    "fusion_loss_barrier": "barrier.fusion.loss",
    "fusion_accuracy_barrier": "barrier.fusion.accuracy",
    "client_accuracy": "barrier.clients.accuracy",
    "client_distance": "barrier.clients.distance",
    "global_loss_barrier": "barrier.to_global.loss",
    "pair_loss_barrier": "barrier.pairs.loss",
    "pair_accuracy_barrier": "barrier.pairs.accuracy",
    "pair_midpoint_loss_gap": "barrier.pairs.midpoint_loss_gap",
    "pair_end_accuracy": "barrier.pairs.end_accuracy",
    "pair_midpoint_accuracy": "barrier.pairs.midpoint_accuracy",
    "calibrated_loss_barrier": "barrier.calibrated.loss",
    "calibrated_accuracy_barrier": "barrier.calibrated.accuracy",
    "calibrated_midpoint_loss_gap": "barrier.calibrated.midpoint_loss_gap",
    "calibrated_fusion_loss_barrier": "barrier.calibrated_fusion.loss",
    "calibrated_fusion_accuracy_barrier": "barrier.calibrated_fusion.accuracy",
    "units_moved": "barrier.units_moved.share",
    "aligned_loss_barrier": "barrier.aligned.loss",
    "aligned_accuracy_barrier": "barrier.aligned.accuracy",
    "aligned_midpoint_accuracy": "barrier.aligned.midpoint_accuracy",
    "aligned_sweeps": "barrier.aligned.sweeps",
    "dead_share": "diagnostics.dead",
    "dormant_share": "diagnostics.dormant",
    "feature_rank": "diagnostics.feature_rank",
    "curvature_rank": "diagnostics.curvature_rank",
    "fisher_rank": "diagnostics.fisher_rank",
}


def measure(run: Run, window: Window, target: float | None) -> dict[str, float | None]:
    """None marks a figure that was not measured, or a target that was not reached."""
    judged = judged_path(run)
    figures = {"accuracy": window.last(run, judged)}
    if window.tasks:
        first, last = window.first(run, judged), figures["accuracy"]
        resets = by_round(run, "units_reset")
        figures |= {
            "first_tasks_accuracy": first,
            "accuracy_change": None if first is None or last is None else last - first,
            "earlier_tasks_accuracy": window.last(run, "earlier_accuracy"),
            "online_accuracy": _online(run, window.length),
            "units_reset": sum(resets.values()) if resets else None,
        }
    else:
        accuracy = by_round(run, judged)
        reached = (number for number, value in accuracy.items() if target is not None and value >= target)
        figures |= {"best_accuracy": max(accuracy.values(), default=None), "rounds_to_target": next(reached, None)}
    if by_round(run, "perplexity"):
        loss, perplexity = (judged.replace("accuracy", name) for name in ("loss", "perplexity"))
        figures |= {"token_loss": window.last(run, loss), "perplexity": window.last(run, perplexity)}
        figures |= {"first_tasks_token_loss": window.first(run, loss)} if window.tasks else {}
    figures |= {
        f"by_client_{key}": window.last(run, f"client_accuracy.{key}") for key in ("mean", "worst", "p10", "std")
    }
    figures |= {name: latest(run, path) for name, path in _LATEST.items()}
    figures |= {MOVED_IN + layer: share for layer, share in (last_moved(run).get("by_layer") or {}).items()}
    return figures | {"bytes_sent": bytes_sent(run), "seconds": lookup(run.summary, "seconds")}


def _online(run: Run, tasks: int) -> float | None:
    values = list(by_task(run, "online_accuracy", "mean").values())[: finished_tasks(run)][-tasks:]
    return fmean(values) if values else None
