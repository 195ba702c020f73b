"""Feed a model's predictions to torchmetrics' metrics. `metric_choices.py` makes those that a config names."""

import copy
import inspect
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedalign.errors import InputError
from fedalign.training.objectives import Objective

Texts = tuple[list[str], list[str]]
"""A batch's generated answers, and their references."""
# A metric may make several one-hot copies of what it is given.
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Metrics:
    """Metrics to compute beside the loss and the accuracy. Each scoring works on its own copies, on the CPU.

    A metric is given `Objective.predictions`: probabilities, with a row for each target. With two classes, a metric
    that has no `num_classes` is given the probability of the `positive` class, and targets of 0 or 1.

    Attributes:
        chosen: Each `torchmetrics.Metric`, by name.
        positive: Which of two classes is the positive one.
        label_scale: In regression, the mean and standard deviation that restore the label's units.
        by_class: The names of the metrics that give a value for each class. The result is their mean over the classes
            that occur among the targets, so whether it is defined never depends on the model.

    Examples:
        >>> from torchmetrics.classification import BinaryAUROC
        >>> meter = Meter(Objective(), Metrics({"auroc": BinaryAUROC()}))
        >>> meter.add(torch.tensor([[0.0, 1.0], [0.0, 2.0], [0.0, 3.0]]), torch.tensor([0, 1, 0]))
        >>> meter.values()
        {'auroc': 0.5}
    """

    chosen: Mapping[str, Any] = field(default_factory=dict)
    positive: int = 1
    label_scale: tuple[float, float] = (0.0, 1.0)
    by_class: frozenset[str] = frozenset()

    @property
    def needs_texts(self) -> bool:
        """Whether any of the metrics scores generated answers."""
        return any(map(takes_text, self.chosen.values()))


class Meter:
    """Computes `metrics` over one pass of batches. It keeps no more than the metrics themselves keep."""

    def __init__(self, objective: Objective, metrics: Metrics) -> None:
        self._objective, self._metrics = objective, metrics
        self._running = {name: copy.deepcopy(metric).cpu() for name, metric in metrics.chosen.items()}
        for metric in self._running.values():
            metric.reset()
        self._of_texts = {name for name, metric in self._running.items() if takes_text(metric)}
        self._has_texts = self._has_nan = False
        self._rows, self._class_counts = 0, torch.zeros(1, dtype=torch.int64)

    def add(self, logits: Tensor, labels: Tensor, texts: Texts | None = None) -> None:
        """Count a batch. Without `texts`, the metrics that score generated answers are left out."""
        if texts:
            self._has_texts = True
            for name in self._of_texts:
                with _computing(name):
                    self._running[name].update(texts[0], _references_for(self._running[name], texts[1]))
        if len(self._of_texts) == len(self._running):
            return
        if logits.ndim == 2:
            # In float32 a confident model's probabilities round to 1, and those ties would lower its AUROC.
            logits, labels = logits.cpu().double(), labels.cpu()
        predictions, targets = (one.cpu() for one in self._objective.predictions(logits, labels))
        self._has_nan |= bool(predictions.isnan().any())
        if len(targets) and not self._has_nan:
            size = max(1, _VALUES_AT_ONCE // predictions[0].numel())
            for chunk in zip(predictions.split(size), targets.split(size), strict=True):
                self._add_rows(*chunk)

    def values(self) -> dict[str, float]:
        """Each metric's value. It is NaN where the targets leave it undefined, or a prediction was not a number."""
        return {name: self._value(name) for name in self._running if self._has_texts or name not in self._of_texts}

    def kept_bytes(self) -> dict[str, int]:
        """For each metric, the size of the predictions that it has kept. That grows with the examples."""
        sizes = {}
        for name, metric in self._running.items():
            states = [state for part in metric.modules() for state in getattr(part, "metric_state", {}).values()]
            kept = [item for state in states if isinstance(state, list) for item in state]
            sizes[name] = sum(getattr(item, "nbytes", 0) for item in kept)
        return sizes

    def _add_rows(self, predictions: Tensor, targets: Tensor) -> None:
        kind, positive = self._objective.kind, self._metrics.positive
        self._rows += len(targets)
        if kind == "regression":
            mean, std = self._metrics.label_scale
            predictions, targets = predictions * std + mean, targets.double() * std + mean
        else:
            counts = targets.sum(0) if kind == "multilabel" else targets.bincount(minlength=predictions.shape[1])
            self._class_counts = self._class_counts + counts
        for name, metric in self._running.items():
            if name in self._of_texts:
                continue
            with _computing(name):
                if self._is_binary(metric):
                    metric.update(predictions[:, positive].clone(), (targets == positive).long())
                else:
                    metric.update(predictions, targets)

    def _is_binary(self, metric: Any) -> bool:
        has_two_classes = self._objective.kind == "multiclass" and len(self._class_counts) == 2
        return has_two_classes and not getattr(metric, "num_classes", None)

    def _value(self, name: str) -> float:
        metric = self._running[name]
        if name not in self._of_texts and (self._has_nan or not self._rows):
            return math.nan
        with _computing(name):
            try:
                value = metric.compute()
            except ValueError:
                # A client may hold a single example, which is too few for a correlation.
                if self._rows == 1:
                    return math.nan
                raise
        # torchmetrics gives zero where a class's examples, or the others, are missing.
        kinds = " ".join(kind.__name__ for kind in type(metric).__mro__)
        is_curve, is_specificity = "PrecisionRecallCurve" in kinds, "Specificity" in kinds
        has_positives, has_negatives = self._class_counts > 0, self._class_counts < self._rows
        defined = has_positives & has_negatives if is_curve or is_specificity else has_positives
        if self._is_binary(metric):
            defined = (has_negatives if is_specificity and not is_curve else defined)[self._metrics.positive, None]
        if name in self._metrics.by_class:
            return float(value.reshape(-1)[defined].double().mean())
        if not isinstance(value, Tensor | float | int) or torch.as_tensor(value).numel() != 1:
            found = f"{value.numel()} numbers" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(f"eval.metrics: {name} gives {found}, and a score is one number")
        return math.nan if is_curve and not defined.all() else float(value)


def takes_text(metric: Any) -> bool:
    """Whether the first argument of `metric.update` is annotated as text, as it is in `torchmetrics.text`."""
    return bool(re.search(r"\bstr\b", _annotations(metric)[0]))


def _references_for(metric: Any, references: list[str]) -> list[Any]:
    """`references`, each in a list of its own if `metric` takes several for an answer."""
    takes_several = re.search(r"(Sequence|list)\[[\w.]*(Sequence|list)\[str", _annotations(metric)[1], re.IGNORECASE)
    return [[one] for one in references] if takes_several else references


def _annotations(metric: Any) -> list[str]:
    parameters = list(inspect.signature(type(metric).update).parameters.values())[1:]
    return [str(parameter.annotation) for parameter in parameters] + ["", ""]


@contextmanager
def _computing(name: str) -> Iterator[None]:
    """Run the metric `name` without warnings, and name it in any error."""
    # In deterministic mode torchmetrics counts with a table of targets × classes². On a CPU it repeats anyway.
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if was_on:
        torch.use_deterministic_algorithms(False)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise InputError(f"eval.metrics: {name} failed: {type(error).__name__}: {error}") from error
    finally:
        if was_on:
            torch.use_deterministic_algorithms(True, warn_only=warned_only)
