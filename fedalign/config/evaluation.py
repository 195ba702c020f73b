"""How the models are scored, and which score judges a run."""

from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from fedalign.config.base import Float, Int, OneOf, Section, as_list

LOGGED_SCORES = ("accuracy", "loss", "perplexity", "rmse", "mae", "r2")
"""The scores that a run logs unasked, where they apply to its task."""
CLASS_METRICS = (
    "auroc",
    "average-precision",
    "f1",
    "precision",
    "recall",
    "specificity",
    "balanced-accuracy",
    "top-5",
    "dice",
    "iou",
)
TEXT_METRICS = ("rouge-l", "bleu", "chrf")
_METRIC = OneOf((*CLASS_METRICS, *TEXT_METRICS, *LOGGED_SCORES), importable=True)
_USUAL_SCORE = {"regression": "rmse", "multi-label": "auroc", "segmentation": "dice", "generation": "loss"}


def metric_name(entry: str) -> str:
    """The name under which an entry of `eval.metrics` is logged.

    Examples:
        >>> metric_name("f1"), metric_name("my.scores:Brier")
        ('f1', 'Brier')
    """
    return entry.rpartition(":")[2].rpartition(".")[2]


class EvalSettings(Section):
    every: Int = Field(1, ge=0)
    """Score the global model every this many rounds. The last round, and a task's last, are scored even with 0."""
    metrics: Annotated[list[Annotated[str, _METRIC]], BeforeValidator(as_list)] = []
    """More scores to log: by name, or the import path of a `torchmetrics.Metric` class or of a function that makes a
    metric. With two classes a named metric is that of the `positive` class. With more it is the mean over the classes
    that occur among the scored labels. `dice` and `iou` pool all pixels. `rouge-l`, `bleu` and `chrf` score generated
    answers."""
    by: str | None = None
    """The score that tuning, verdicts, plots, `patience` and the best model go by: any that `metrics` could list.
    Unset: `accuracy`; for regression `rmse`, multi-label `auroc`, segmentation `dice` and generation `loss`."""
    patience: Int | None = Field(None, ge=1)
    """Stop when the validation score has not improved in this many scorings. The run's result is then its best
    validation round. Needs `data.validation`."""
    positive: str | Int | None = None
    """With two classes, the name of the class that `metrics` treat as positive. Unset: the second, such as 1 or yes."""
    lower_is_better: Annotated[list[str], BeforeValidator(as_list)] = []
    """The names of your own `metrics` for which a lower value is better. It is filled in from each metric's
    `higher_is_better`, so that a run folder can be read without your code."""
    ema: Float | None = Field(None, ge=0, lt=1)
    """Also score, and save, a moving average of the global model with this decay a round. Training is unchanged."""
    clients: bool = False
    """Also score each client on its own test examples. It is always done under `strategy.keep_local`."""
    for_tuning: bool = False
    """Score only what tuning reads: the validation split, in the closing rounds. `compare` sets it for tuning runs."""

    @field_validator("metrics")
    @classmethod
    def _check_names_differ(cls, entries: list[str]) -> list[str]:
        names = list(map(metric_name, entries))
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two of them would be logged as {twice[0]!r}")
        return entries

    @field_validator("by")
    @classmethod
    def _spell_by(cls, by: str | None, info: ValidationInfo) -> str | None:
        listed = {metric_name(entry): entry for entry in info.data.get("metrics", [])}
        if by is None or by in listed:
            return by
        by = _METRIC.match(by)
        if listed.get(name := metric_name(by), by) != by:
            raise ValueError(f"it would be logged as {name!r}, and so would {listed[name]}, of eval.metrics")
        return by


def judging_score(settings: EvalSettings, task: str) -> str:
    """The name of the score that judges a run of this `task`."""
    return metric_name(settings.by or _USUAL_SCORE.get(task, "accuracy"))


def asked_metrics(settings: EvalSettings, task: str) -> dict[str, str]:
    """For each score that torchmetrics is to compute, its name and what the config says: a name or an import path."""
    entries = {metric_name(entry): entry for entry in settings.metrics}
    entries.setdefault(name := judging_score(settings, task), settings.by or name)
    return {name: entry for name, entry in entries.items() if entry not in LOGGED_SCORES}
