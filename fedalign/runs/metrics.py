"""The table of metrics. A new metric is a line here, and its name is then added wherever it should be shown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from fedalign.config import Config
from fedalign.config.evaluation import asked_metrics, judging_score
from fedalign.util.formats import Format, bound, duration, size

NUMBER, SHARE, COUNT = Format(3), Format(1, is_share=True), Format(0)
LABEL_UNITS = Format(None)

Summary = Literal[
    "last", "best", "target", "latest", "mean", "first-tasks", "last-tasks", "change", "within-tasks", "sum"
]


@dataclass(frozen=True)
class Metric:
    """One number that a run logs, or that sums a run up.

    Attributes:
        name: Its key in `METRICS`, and its column in a comparison's CSV files and frame.
        path: Where it is in a line of metrics.jsonl, with nested keys joined by dots. Empty if it is worked out.
        label: What pages and tables call it.
        format: How its values are written.
        better: Which direction is better, if either is.
        summary: How a comparison reduces a run's values to one; `comparison.results` defines each way. Without it,
            the metric is left out of comparisons' tables.
        needs: The metric is drawn and compared only for runs that log this path.
        per_task: How a chart by task reduces a task's rounds to one value.
        proper_name: A first word of the label that keeps its capital within a sentence.
    """

    name: str
    path: str
    label: str
    format: Format = NUMBER
    better: Literal["higher", "lower"] | None = None
    summary: Summary | None = None
    needs: str = ""
    per_task: Literal["end", "mean", "sum"] = "mean"
    proper_name: str = ""

    @property
    def noun(self) -> str:
        """The label as it is written within a sentence."""
        is_proper = self.label.partition(",")[0].partition(" ")[0] == self.proper_name
        return self.label.lower() if self.label[1:].islower() and not is_proper else self.label

    @property
    def sign(self) -> int:
        """Multiplying by this makes the best value the largest."""
        return -1 if self.better == "lower" else 1


ACCURACY = Metric("accuracy", "accuracy", "Accuracy", SHARE, "higher", "last", per_task="end")
RMSE = Metric("rmse", "rmse", "RMSE", LABEL_UNITS, "lower", "last", per_task="end")
MAE = Metric("mae", "mae", "MAE", LABEL_UNITS, "lower", "last", per_task="end")
R2 = Metric("r2", "r2", "R²", NUMBER, "higher", "last", per_task="end")
LOSS = Metric("loss", "loss", "Loss", NUMBER, "lower")
PERPLEXITY = Metric("perplexity", "perplexity", "Perplexity", Format(2), "lower", "last", per_task="end")

_LOGGED = {one.name: one for one in (ACCURACY, RMSE, MAE, R2, PERPLEXITY)}
_LOGGED["loss"] = replace(LOSS, summary="last", per_task="end")
_NAMED = {
    "auroc": ("AUROC", NUMBER),
    "average-precision": ("Average precision", NUMBER),
    "f1": ("F1", SHARE),
    "precision": ("Precision", SHARE),
    "recall": ("Recall", SHARE),
    "specificity": ("Specificity", SHARE),
    "balanced-accuracy": ("Balanced accuracy", SHARE),
    "top-5": ("Top-5 accuracy", SHARE),
    "dice": ("Dice", SHARE),
    "iou": ("IoU", SHARE),
    "rouge-l": ("ROUGE-L", SHARE),
    "bleu": ("BLEU", SHARE),
    "chrf": ("chrF", SHARE),
}


def main_score(config: Config) -> Metric:
    """The metric by which a run of `config` is judged, tuned and compared."""
    name = judging_score(config.eval, config.data.task)
    return _LOGGED.get(name) or next(score for score in asked_scores(config) if score.name == name)


def asked_scores(config: Config) -> list[Metric]:
    """The scores that torchmetrics computes for a run of `config`."""
    scores = []
    for name, entry in asked_metrics(config.eval, config.data.task).items():
        label, written = _NAMED.get(entry, (name, Format(4)))
        better: Any = "lower" if ":" in entry and name in config.eval.lower_is_better else "higher"
        proper_name = label if ":" in entry or name == "dice" else ""
        scores.append(Metric(name, name, label, written, better, "last", per_task="end", proper_name=proper_name))
    return scores


def usual_scores(*, is_regression: bool) -> list[Metric]:
    """The scores that every run's summary gives."""
    return [RMSE, MAE, R2] if is_regression else [ACCURACY]


def scores_of(config: Config) -> list[Metric]:
    """The scores that the summary of a run of `config` gives, with the main score first."""
    usual = usual_scores(is_regression=config.data.is_regression)
    return list(dict.fromkeys([main_score(config), *usual, *asked_scores(config)]))


def client_metrics(score: Metric, split: str = "") -> list[Metric]:
    """The clients' mean, worst, tail and standard deviation of `score`. `split` is "validation_" or, for test, ""."""
    tail = 10 if score.better == "higher" else 90
    labels = {"mean": "Mean", "worst": "Worst", f"p{tail}": f"{tail}th percentile", "std": "Standard deviation"}
    return [
        replace(
            score,
            name=f"by_client_{split}{'' if score is ACCURACY else f'{score.name}_'}{key}",
            path=f"client_{split}{score.name}.{key}",
            label=label,
            better="lower" if key == "std" else score.better,
            summary=None if split else "last",
        )
        for key, label in labels.items()
    ]


def _over_the_run(score: Metric) -> list[Metric]:
    name, label = score.name, score.label
    return [
        replace(score, name=f"first_tasks_{name}", label=f"{label}, first tasks", summary="first-tasks"),
        replace(score, name=f"{name}_change", label=f"{label}, last tasks less first", summary="change"),
        replace(
            score,
            name=f"earlier_tasks_{name}",
            path=f"earlier_{name}",
            label=f"{label} on earlier tasks",
            summary="last-tasks",
        ),
        replace(score, name=f"best_{name}", label=f"{label}, best round", summary="best"),
        replace(score, name=f"global_{name}", path="", label="Global model", summary=None),
    ]


def _other_splits_and_models(metric: Metric) -> Iterator[Metric]:
    kinds = {"validation_": "validation", "ema_": "moving average", "ema_validation_": "moving average, validation"}
    compared = {"seen_": "seen clients", "unseen_": "unseen clients", "average_": "averaged model"}
    for prefix, words in (kinds | compared).items():
        path, summary = prefix + metric.path, metric.summary if prefix in compared else None
        yield replace(metric, name=path, path=path, label=f"{metric.label}, {words}", summary=summary)


def _on_paths(score: Metric) -> Iterator[Metric]:
    """What a round's barrier holds for one of the `asked_scores`. A barrier is in the score's own units."""
    name, noun = score.name, score.noun
    barriers: list[tuple[str, str, str, Any, Any]] = [
        (f"fusion_{name}_barrier", f"fusion.{name}", f"Fusion {noun} barrier", None, "latest"),
        (f"client_{name}", f"clients.{name}", f"Local models' {noun}", score.better, "latest"),
        (f"mean_model_{name}", f"mean_model.{name}", f"Averaged model's {noun}", score.better, None),
        (f"global_model_{name}", f"global_model.{name}", f"Global model's {noun}", score.better, None),
        (f"global_{name}_barrier", f"to_global.{name}", f"{score.label} barrier to global", "lower", None),
        (f"pair_{name}_barrier", f"pairs.{name}", f"Pair {noun} barrier", "lower", "latest"),
        (f"pair_end_{name}", f"pairs.end_{name}", f"End {noun}", score.better, "latest"),
        (f"pair_midpoint_{name}", f"pairs.midpoint_{name}", f"Midpoint {noun}", score.better, "latest"),
        (f"aligned_{name}_barrier", f"aligned.{name}", f"Aligned {noun} barrier", "lower", "latest"),
        (f"aligned_midpoint_{name}", f"aligned.midpoint_{name}", f"Aligned midpoint {noun}", score.better, "latest"),
    ]
    for key, path, label, better, summary in barriers:
        yield Metric(key, f"barrier.{path}", label, score.format, better, summary)


# In the order of the CSV files' columns.
_TABLE = (
    ACCURACY, *_over_the_run(ACCURACY), RMSE, MAE, R2, *_over_the_run(RMSE),
    Metric("online_accuracy", "online_accuracy", "Online accuracy", SHARE, "higher", "within-tasks"),
    Metric("units_reset", "units_reset", "Units reset", COUNT, None, "sum", per_task="sum"),
    Metric("rounds_to_target", "", "Rounds to target", Format(1), "lower", "target"),
    LOSS,
    replace(LOSS, name="token_loss", summary="last", needs="perplexity"),
    PERPLEXITY,
    replace(LOSS, name="first_tasks_token_loss", summary="first-tasks", needs="perplexity"),
    *(one for score in (ACCURACY, RMSE) for split in ("", "validation_") for one in client_metrics(score, split)),
    *(one for metric in (ACCURACY, RMSE, MAE, R2, LOSS, PERPLEXITY) for one in _other_splits_and_models(metric)),

    Metric("fusion_loss_barrier", "barrier.fusion.loss", "Fusion loss barrier", NUMBER, None, "latest"),
    Metric("fusion_accuracy_barrier", "barrier.fusion.accuracy", "Fusion accuracy barrier", SHARE, None, "latest"),
    Metric("client_accuracy", "barrier.clients.accuracy", "Local models' accuracy", SHARE, "higher", "latest"),
    Metric("client_loss", "barrier.clients.loss", "Local models' loss", NUMBER, "lower", "latest", needs="rmse"),
    Metric("client_distance", "barrier.clients.distance", "Clients' distance", NUMBER, None, "latest"),
    Metric("mean_model_accuracy", "barrier.mean_model.accuracy", "Averaged model's accuracy", SHARE, "higher"),
    Metric("mean_model_loss", "barrier.mean_model.loss", "Averaged model's loss", NUMBER, "lower"),
    Metric("global_model_accuracy", "barrier.global_model.accuracy", "Global model's accuracy", SHARE, "higher"),
    Metric("global_model_loss", "barrier.global_model.loss", "Global model's loss", NUMBER, "lower"),
    Metric("global_loss_barrier", "barrier.to_global.loss", "Loss barrier to global", NUMBER, "lower", "latest"),
    Metric("global_accuracy_barrier", "barrier.to_global.accuracy", "Accuracy barrier to global", SHARE, "lower"),
    Metric("global_midpoint_loss_gap", "barrier.to_global.midpoint_loss_gap", "Midpoint gap to global", NUMBER,
           "lower"),
    Metric("pair_loss_barrier", "barrier.pairs.loss", "Pair loss barrier", NUMBER, "lower", "latest"),
    Metric("pair_accuracy_barrier", "barrier.pairs.accuracy", "Pair accuracy barrier", SHARE, "lower", "latest"),
    Metric("pair_midpoint_loss_gap", "barrier.pairs.midpoint_loss_gap", "Midpoint loss gap", NUMBER, "lower", "latest"),
    Metric("pair_end_accuracy", "barrier.pairs.end_accuracy", "End accuracy", SHARE, "higher", "latest"),
    Metric("pair_midpoint_accuracy", "barrier.pairs.midpoint_accuracy", "Midpoint accuracy", SHARE, "higher", "latest"),

    Metric("calibrated_loss_barrier", "barrier.calibrated.loss", "Calibrated loss barrier", NUMBER, "lower", "latest"),
    Metric("calibrated_accuracy_barrier", "barrier.calibrated.accuracy", "Calibrated accuracy barrier", SHARE,
           "lower", "latest"),
    Metric("calibrated_midpoint_loss_gap", "barrier.calibrated.midpoint_loss_gap", "Calibrated midpoint gap", NUMBER,
           "lower", "latest"),
    Metric("calibrated_fusion_loss_barrier", "barrier.calibrated_fusion.loss", "Calibrated fusion loss barrier", NUMBER,
           None, "latest"),
    Metric("calibrated_fusion_accuracy_barrier", "barrier.calibrated_fusion.accuracy",
           "Calibrated fusion accuracy barrier", SHARE, None, "latest"),
    Metric("calibrated_client_accuracy", "barrier.calibrated_fusion.clients.accuracy",
           "Local models' calibrated accuracy", SHARE, "higher"),
    Metric("calibrated_mean_model_accuracy", "barrier.calibrated_fusion.mean_model.accuracy",
           "Averaged model's calibrated accuracy", SHARE, "higher"),
    Metric("units_moved", "barrier.units_moved.share", "Units moved", SHARE, "lower", "latest"),
    Metric("aligned_loss_barrier", "barrier.aligned.loss", "Aligned loss barrier", NUMBER, "lower", "latest"),
    Metric("aligned_accuracy_barrier", "barrier.aligned.accuracy", "Aligned accuracy barrier", SHARE, "lower",
           "latest"),
    Metric("aligned_midpoint_loss_gap", "barrier.aligned.midpoint_loss_gap", "Aligned midpoint gap", NUMBER, "lower"),
    Metric("aligned_midpoint_accuracy", "barrier.aligned.midpoint_accuracy", "Aligned midpoint accuracy", SHARE,
           "higher", "latest"),
    Metric("aligned_sweeps", "barrier.aligned.sweeps", "Sweeps", Format(1), "lower", "latest"),

    Metric("dead_share", "diagnostics.dead", "Dead units", SHARE, "lower", "latest"),
    Metric("dormant_share", "diagnostics.dormant", "Dormant units", SHARE, "lower", "latest"),
    Metric("feature_rank", "diagnostics.feature_rank", "Feature rank", COUNT, "higher", "latest"),
    Metric("curvature_rank", "diagnostics.curvature_rank", "Curvature rank", COUNT, "higher", "latest"),
    Metric("fisher_rank", "diagnostics.fisher_rank", "Fisher rank", COUNT, "higher", "latest"),
    Metric("weight_norm", "diagnostics.weight_norm", "Weight norm"),
    Metric("gradient_norm", "diagnostics.gradient_norm", "Gradient norm"),
    Metric("loss_jump", "reset.loss_jump", "Loss jump at a reset", NUMBER, "lower"),

    Metric("epsilon", "epsilon", "ε", Format(with_unit=bound), "lower", "latest", per_task="end"),
    Metric("clip", "clip", "Clip", NUMBER, None, "latest"),
    Metric("clipped", "clipped", "Clients clipped", SHARE, None, "latest"),

    Metric("train_loss", "train_loss", "Clients' training loss", NUMBER, "lower"),
    Metric("update_norm", "update_norm", "Update norm"),
    Metric("lora_error", "lora_error", "LoRA averaging error", NUMBER, "lower", "mean"),
    Metric("time_to_target", "", "Time to target", Format(with_unit=duration), "lower"),
    Metric("clock", "clock", "Simulated time", Format(with_unit=duration), "lower", "latest", per_task="end"),
    Metric("staleness", "staleness", "Staleness", Format(1), "lower", "mean"),
    Metric("max_staleness", "max_staleness", "Largest staleness", COUNT, "lower"),
    Metric("node_distance", "node_distance", "Nodes' distance from their average", NUMBER, None, "latest"),
    Metric("bytes_sent", "", "Sent", Format(with_unit=size), "lower"),
    Metric("seconds", "seconds", "Time", Format(with_unit=duration), "lower"),
)  # fmt: skip

METRICS = {metric.name: metric for metric in _TABLE}


def metrics_of(config: Config) -> dict[str, Metric]:
    """`METRICS`, and before them all that a run of `config` logs or is summed up by for its own choice of scores."""
    return _table_with(main_score(config), tuple(asked_scores(config)))


@lru_cache(maxsize=32)
def _table_with(main: Metric, asked: tuple[Metric, ...]) -> dict[str, Metric]:
    own = [] if main in (ACCURACY, RMSE) else [main, *_over_the_run(main)]
    for score in asked if main in (ACCURACY, RMSE) else (main, *asked):
        own += [score, *client_metrics(score), *client_metrics(score, "validation_"), *_other_splits_and_models(score)]
    table = {metric.name: metric for metric in (*own, *(one for score in asked for one in _on_paths(score)))}
    return table | {name: metric for name, metric in METRICS.items() if name not in table}


def by_path(config: Config) -> dict[str, Metric]:
    """For each path, the metric that a run of `config` logs there. Metrics worked out from it are left out."""
    return {metric.path: metric for metric in reversed(metrics_of(config).values()) if metric.path}


def lookup(record: Any, path: str) -> float | None:
    """The finite number at a dotted path, such as "barrier.pairs.loss"."""
    for name in path.split("."):
        record = record.get(name) if isinstance(record, dict) else None
    return record if isinstance(record, int | float) and math.isfinite(record) else None


def numbers(line: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Every number in a line of metrics but the round, with its keys joined by slashes."""
    for key, value in line.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "round":
            yield prefix + key, value
