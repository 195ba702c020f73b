"""The metrics that a config asks for, as `barrier`, `fuse` and `star` show them and choose by them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fedalign.cli.merging.datasets import MergeData
from fedalign.config import Config
from fedalign.config.evaluation import asked_metrics, judging_score, metric_name
from fedalign.errors import InputError
from fedalign.fusion.scoring import evaluating, outputs_of
from fedalign.runs.metrics import ACCURACY, LOSS, Metric, asked_scores
from fedalign.training import objective_of
from fedalign.training.metric_choices import check_metrics, configured_metrics, with_directions
from fedalign.training.metrics import takes_text
from fedalign.util.objects import PREFIX


class Judging:
    """The metrics of `config`, for a `model` whose logits stand for `classes`, tried on a little of `data`.

    Attributes:
        metrics: What computes them.
        asked, on_paths: How each is named and written; and those among them that need no generated text.
        by: The score that chooses a soup, and that a fused model's page leads with.
        search_by: The score that chooses a merge's settings: `by`, but by default the loss for a language model.
        deciding: `metrics`, with only the metric that `by` needs.
    """

    def __init__(self, config: Config, data: MergeData, model: nn.Module, classes: Sequence[str]) -> None:
        entries = asked_metrics(config.eval, config.data.task)
        self._wanted = entries.get(judging_score(config.eval, config.data.task), "")
        config = with_directions(_computable(config))
        self.metrics, self.asked = configured_metrics(config, data.data, model, classes), asked_scores(config)
        self.on_paths = [one for one in self.asked if not takes_text(self.metrics.chosen[one.name])]
        name = judging_score(config.eval, config.data.task)
        # RMSE and R² rank models as the squared error does, and perplexity as the loss does.
        usual = ACCURACY if name == "accuracy" and objective_of(model).has_accuracy else LOSS
        self.by: Metric = next((one for one in self.asked if one.name == name), usual)
        self.search_by = self.by if classes or config.eval.by else LOSS
        self.deciding = replace(self.metrics, chosen={name: self.metrics.chosen[name]} if self.by in self.asked else {})
        if self.asked:
            with evaluating(model):
                outputs = next(outputs_of(model, data.batches("train", stop=4), self.metrics))
            check_metrics(self.metrics, objective_of(model), outputs, data.size("test"))

    def check_can_choose(self, choice: str) -> None:
        """Refuse to make the `choice`, such as a soup, by another score than the config's."""
        if self._wanted.startswith(PREFIX):
            raise InputError(
                f"eval.by was given as a Python object, {metric_name(self._wanted)}, which a folder cannot hold, so it "
                f"cannot choose the {choice}. Give its import path or another score, with --set eval.by=..."
            )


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
