"""Make the metrics that a config names, and refuse those that do not fit its task."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.base import squash
from fedalign.config.evaluation import CLASS_METRICS, LOGGED_SCORES, TEXT_METRICS, asked_metrics, metric_name
from fedalign.data import Data
from fedalign.errors import InputError
from fedalign.training.metrics import Meter, Metrics, Texts, takes_text
from fedalign.training.objectives import Objective, objective_of
from fedalign.util.imports import accepted_arguments, construct, load_object

MOST_KEPT_BYTES = 1 << 29
"""The most predictions that a metric may keep over one split. Sorting them takes several times as much."""
# The ends of torchmetrics' class names. Dice over pooled pixels is their F1.
_BY_CLASS = {
    "auroc": "AUROC",
    "average-precision": "AveragePrecision",
    "f1": "F1Score",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
    "balanced-accuracy": "Recall",
    "dice": "F1Score",
    "iou": "JaccardIndex",
}
_SYMMETRIC = ("auroc", "balanced-accuracy")


def configured_metrics(config: Config, data: Data, model: nn.Module, classes: Sequence[str]) -> Metrics:
    """The metrics of `config` for `model`, whose logits stand for `classes` unless they are tokens or a number."""
    _check_logged_scores(config, data)
    kind, asked = objective_of(model).kind, asked_metrics(config.eval, config.data.task)
    count = data.tokens.vocabulary if data.tokens and data.predicts_tokens else len(classes)
    chosen = {}
    for name, entry in asked.items():
        chosen[name] = _own_metric(entry, kind, count) if ":" in entry else _named_metric(name, config, data, count)
        if takes_text(chosen[name]) and config.data.task != "generation":
            raise InputError(f'eval.metrics: {name} scores generated answers, so it needs data.task = "generation"')
        if ":" in entry and chosen[name].higher_is_better is None:
            raise InputError(f"eval.metrics: {name} does not say which way is better; set its higher_is_better")
        if chosen[name].higher_is_better is not False and name in config.eval.lower_is_better:
            raise InputError(f"eval.lower_is_better lists {name}, for which higher is better; take it out")
    has_two_classes = kind == "multiclass" and count == 2 and not data.predicts_tokens
    if config.eval.positive is not None and not (has_two_classes and asked):
        raise InputError("eval.positive does nothing without eval.metrics and exactly two classes; leave it out")
    scale = (data.schema and data.schema.target) or (0.0, 1.0)
    by_class = frozenset(name for name, entry in asked.items() if entry in _BY_CLASS)
    return Metrics(chosen, _positive(config.eval.positive, classes), scale, by_class)


def lower_is_better(entries: Iterable[str], listed: Sequence[str]) -> list[str]:
    """`listed`, and the name of each other metric at an import path in `entries` whose `higher_is_better` is False."""
    lower = list(listed)
    for entry in (entry for entry in entries if ":" in entry and metric_name(entry) not in lower):
        found = load_object(entry, "eval.metrics")
        if not isinstance(found, nn.Module) and getattr(found, "higher_is_better", None) is None:
            # A function has to be called. The direction does not depend on the number of classes.
            found = _own_metric(entry, "multiclass", 10, num_labels=10)
        lower += [metric_name(entry)] if getattr(found, "higher_is_better", None) is False else []
    return lower


def with_directions(config: Config) -> Config:
    """`config`, with `eval.lower_is_better` filled in."""
    lower = lower_is_better(asked_metrics(config.eval, config.data.task).values(), config.eval.lower_is_better)
    return config.model_copy(update={"eval": config.eval.model_copy(update={"lower_is_better": lower})})


def check_metrics(
    metrics: Metrics, objective: Objective, outputs: tuple[Tensor, Tensor, Texts | None], examples: int
) -> None:
    """Try `metrics` on one batch's `outputs`, and refuse any that would keep too much of a split of `examples`."""
    meter = Meter(objective, metrics)
    meter.add(*outputs)
    for name, size in meter.kept_bytes().items():
        if (needed := size * examples / len(outputs[1])) > MOST_KEPT_BYTES:
            raise InputError(
                f"eval.metrics: {name} keeps every prediction, about {needed / 1e9:,.1f} GB for {examples:,} examples, "
                f"and the limit is {MOST_KEPT_BYTES / 1e9:.1f} GB. Score fewer examples, or give a metric that counts, "
                "as torchmetrics' AUROC does with `thresholds`"
            )
    meter.values()


def check_positive_class(config: Config, classes: Sequence[str], counts: Sequence[int]) -> None:
    """Refuse a positive class that is the commoner of two only because of how their names sort."""
    names = [entry for entry in asked_metrics(config.eval, config.data.task).values() if entry in _BY_CLASS]
    names = [name for name in names if name not in _SYMMETRIC]
    is_by_chance = len(classes) == 2 and config.eval.positive is None and squash(classes[1]) not in ("1", "yes", "true")
    if names and is_by_chance and counts[1] > counts[0]:
        raise InputError(
            f"eval.metrics: {names[0]} scores one of two classes, and would take {classes[1]!r}, the commoner, only "
            f'because its name sorts last. Set eval.positive = "{classes[0]}" or "{classes[1]}"'
        )


def _named_metric(name: str, config: Config, data: Data, count: int) -> Any:
    # Imported late: torchmetrics takes seconds, and most runs need none of it.
    from torchmetrics import classification

    if name in TEXT_METRICS:
        from fedalign.training.metrics_of_text import TEXT_METRIC_CLASSES

        return TEXT_METRIC_CLASSES[name]()
    task = config.data.task
    unfit = {"regression": CLASS_METRICS, "multi-label": ("balanced-accuracy", "top-5")}.get(task, ())
    if name in unfit:
        raise InputError(f'eval.metrics: {name} cannot score data.task = "{task}"')
    if name == "top-5":
        if count <= 5:
            raise InputError(f"eval.metrics: top-5 needs more than 5 classes, and there are {count}")
        return classification.MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False)
    if data.predicts_tokens:
        raise InputError(f"eval.metrics: {name} needs classes, and this model predicts tokens; top-5 can score those")
    if task != "multi-label" and count == 2 and name != "balanced-accuracy":
        return getattr(classification, f"Binary{_BY_CLASS[name]}")(validate_args=False)
    prefix = "Multilabel" if task == "multi-label" else "Multiclass"
    return getattr(classification, prefix + _BY_CLASS[name])(count, average="none", validate_args=False)


def _own_metric(entry: str, kind: str, count: int, **more: Any) -> Any:
    """The metric at the import path `entry`. A class or a function is given the task and its size, if it asks."""
    from torchmetrics import Metric

    metric = load_object(entry, "eval.metrics")
    if callable(metric) and not isinstance(metric, Metric):
        offered = {
            "multiclass": {"task": "binary" if count == 2 else kind, "num_classes": count},
            "multilabel": {"task": kind, "num_labels": count},
        }.get(kind, {})
        metric = construct(metric, accepted_arguments(metric, offered | more), "eval.metrics")
    if not isinstance(metric, Metric):
        raise InputError(
            f"eval.metrics: {entry} should be a torchmetrics.Metric, its class or a function that makes one, "
            f"not a {type(metric).__name__}"
        )
    return metric


def _check_logged_scores(config: Config, data: Data) -> None:
    logged = ["rmse", "mae", "r2", "loss"] if data.is_regression else ["accuracy", "loss"]
    logged += ["perplexity"] if data.predicts_tokens else []
    for key, name in (("by", config.eval.by), *(("metrics", entry) for entry in config.eval.metrics)):
        if name in LOGGED_SCORES and name not in logged:
            raise InputError(f"eval.{key}: this task has no {name}; it logs {', '.join(logged)}")


def _positive(name: str | int | None, classes: Sequence[str]) -> int:
    if name is None:
        return 1
    if str(name) not in classes:
        raise InputError(f"eval.positive: there is no class {str(name)!r}; they are {classes[0]!r} and {classes[1]!r}")
    return classes.index(str(name))
