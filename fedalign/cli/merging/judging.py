"""The metrics that a config asks for, as `barrier`, `fuse` and `star` show them and choose by them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fedalign.cli.merging.datasets import MergeData
from fedalign.config import Config
from fedalign.config.evaluation import asked_metrics, judging_score
from fedalign.fusion.scoring import evaluating, outputs_of
from fedalign.runs.metrics import ACCURACY, LOSS, Metric, asked_scores
from fedalign.training import objective_of
from fedalign.training.metric_choices import check_metrics, configured_metrics, with_directions
from fedalign.training.metrics import takes_text
from fedalign.util.objects import PREFIX

# RMSE and R² rank models as the squared error does, and perplexity as the loss does.
_USUAL = {"accuracy": ACCURACY} | dict.fromkeys(("loss", "perplexity", "rmse", "r2"), LOSS)


class Judging:
    """The metrics of `config`, for a `model` whose logits stand for `classes`, tried on a little of `data`.

    Attributes:
        metrics: What computes them.
        asked, on_paths: How each is named and written; and those among them that need no generated text.
        by: The score that chooses a soup or a merge's settings, or None to leave that to the command.
        deciding: `metrics`, with only the metric that `by` needs.
    """

    def __init__(self, config: Config, data: MergeData, model: nn.Module, classes: Sequence[str]) -> None:
        config = with_directions(_computable(config))
        self.metrics, self.asked = configured_metrics(config, data.data, model, classes), asked_scores(config)
        self.on_paths = [one for one in self.asked if not takes_text(self.metrics.chosen[one.name])]
        name = judging_score(config.eval, config.data.task)
        self.by: Metric | None = next((one for one in self.asked if one.name == name), None)
        self.deciding = replace(self.metrics, chosen={name: self.metrics.chosen[name]} if self.by else {})
        if self.by is None and (config.eval.by or name == "loss"):
            self.by = _USUAL[name]
        if self.asked:
            with evaluating(model):
                outputs = next(outputs_of(model, data.batches("train", stop=4), self.metrics))
            check_metrics(self.metrics, objective_of(model), outputs, data.size("test"))


def _computable(config: Config) -> Config:
    """`config`, without the metrics that were Python objects, and with MAE as a metric if it is to decide."""
    settings, asked = config.eval, asked_metrics(config.eval, config.data.task)
    changes: dict[str, object] = {"by": "torchmetrics:MeanAbsoluteError"} if settings.by == "mae" else {}
    if lost := [name for name, entry in asked.items() if entry.startswith(PREFIX)]:
        warnings.warn(f"{', '.join(lost)} was given as a Python object, and is left out here", stacklevel=1)
        changes["metrics"] = [entry for name, entry in asked.items() if name not in lost]
        changes |= {"by": None} if judging_score(settings, config.data.task) in lost else {}
        changes |= {} if changes["metrics"] else {"positive": None}
    return config.model_copy(update={"eval": settings.model_copy(update=changes)})
