"""A merged model's test scores, beside those of its parents, their base, their mean and their ensemble."""

import math
import statistics
from collections.abc import Mapping, Sequence

from fedalign.cli.merging.datasets import MergeData
from fedalign.cli.merging.model_set import ModelSet, only
from fedalign.cli.merging.tables import shown
from fedalign.fusion import Score
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batch, Batches, score_logits
from fedalign.fusion.states import State
from fedalign.report.text import TextTable
from fedalign.runs.metrics import ACCURACY, LOSS, Metric
from fedalign.training import objective_of

PLAIN_MEAN, ENSEMBLE, FUSED = "Plain mean", "Ensemble", "Fused"


def compared(models: ModelSet, shares: Sequence[float], aligned: Sequence[State] | None) -> "Baselines":
    """The parents, their base, their means and their ensemble. `aligned` is None if its mean is the merge itself."""
    baselines = Baselines(models)
    images = models.saved_base and models.saved_base.description.images
    # A base with other preprocessing, or another head, has no score of its own on these batches.
    if models.base and not models.averaged and images in (None, models.description.images):
        baselines.add("Base", models.base)
    means = {PLAIN_MEAN: models.with_whole_heads([member.state for member in models.members], shares)}
    if aligned and models.config.barrier.align != "none":
        means["Aligned mean"] = list(aligned)
    for label, states in means.items():
        baselines.add(label, Mixer(models.model, states, models.training_sample, False).load(shares).state_dict())
    baselines.add_ensemble()
    return baselines


class Baselines:
    """A row for each model, with its test score on each data set, or None where it lacks some of the set's classes.

    Where the data sets have different classes, a second table rules out the classes that each data set lacks.
    """

    def __init__(self, models: ModelSet) -> None:
        self._models, self._objective = models, objective_of(models.model)
        usual, judging = [ACCURACY, LOSS] if self._objective.has_accuracy else [LOSS], models.judging
        self._metrics = list(dict.fromkeys([judging.by, *usual, *judging.asked]))
        self._rows: dict[str, list[Score | None]] = {}
        self._rows_given_task: dict[str, list[Score | None]] = {}
        for index, member in enumerate(models.members, start=1):
            self._add_row(
                f"{index}. {member.name}",
                [
                    self._scores_of(member.state, data, member.logits)
                    if member.knows_classes_of(data)
                    else (None, None)
                    for data in models.datasets
                ],
            )

    def add(self, label: str, state: State) -> list[Score]:
        """Add a row for `state`, and return its score on each data set."""
        scores = [self._scores_of(state, data) for data in self._models.datasets]
        self._add_row(label, scores)
        return [plain for plain, _ in scores]

    def add_ensemble(self) -> None:
        """Add a row for the parents' mean probabilities, or in regression their mean prediction."""
        models = self._models

        def mean(batch: Batch) -> Batch:
            outputs = (one for member in models.members for one in models.outputs(member.state, [batch], member.logits))
            logits, labels = zip(*(self._objective.rows(*one) for one in outputs), strict=True)
            return self._objective.mean_logits(logits), labels[0]

        self._add_row(ENSEMBLE, [self._scores(data, map(mean, data.batches("test"))) for data in models.datasets])

    def answer(self) -> str:
        """A sentence with the fused model's score, and that of its best parent if any can be scored on all the data."""
        metric, parents = self._metrics[0], list(self._rows.values())[: len(self._models.members)]
        mean = "mean " if len(self._models.datasets) > 1 else ""
        text = f"The fused model's {mean}test {metric.noun} is {_mean(self._rows[FUSED], metric)}"
        if values := [value for row in parents if math.isfinite(value := _value(row, metric))]:
            text += f", and its best parent's is {shown(max(values, key=lambda one: metric.sign * one), metric)}"
        return f"{text}."

    def facts(self) -> dict[str, str]:
        metric = self._metrics[0]
        return {f"{label}, {metric.noun}": _mean(self._rows[label], metric) for label in (FUSED, PLAIN_MEAN, ENSEMBLE)}

    def tables(self, recipe: str) -> list[TextTable]:
        """`recipe` says how the fused model was made."""
        counts = " and ".join(f"{one.examples:,}" for one in self._rows[FUSED] if one)
        caption = f"On all {counts} test {self._models.data.unit}. The ensemble runs every model."
        if self._models.has_batchnorm:
            caption += " BatchNorm is re-estimated in the merged models."
        tables = [self._table("Comparison", self._rows, recipe, caption)]
        if any(data.logits is not None for data in self._models.datasets):
            caption = "Here a model chooses only among the classes of each data set. The saved model chooses among all."
            tables.append(self._table("Given the data set", self._rows_given_task, recipe, caption))
        return tables

    def _scores_of(self, state: State, data: MergeData, logits: list[int] | None = None) -> tuple[Score, Score]:
        if data.logits is None:
            return (plain := self._models.score(state, data.batches("test"), logits)), plain
        return self._scores(data, self._models.outputs(state, data.batches("test"), logits))

    def _scores(self, data: MergeData, outputs: Batches) -> tuple[Score, Score]:
        """The score of these (logits, labels), and their score among the classes of `data` alone."""
        metrics = self._models.judging.metrics
        if data.logits is None:
            return (plain := score_logits(self._objective, outputs, metrics)), plain
        outputs = list(outputs)
        own = ((only(data.logits, logits), labels) for logits, labels in outputs)
        return score_logits(self._objective, outputs, metrics), score_logits(self._objective, own, metrics)

    def _add_row(self, label: str, scores: Sequence[tuple[Score | None, Score | None]]) -> None:
        self._rows[label], self._rows_given_task[label] = map(list, zip(*scores, strict=True))

    def _table(self, title: str, rows: Mapping[str, Sequence[Score | None]], recipe: str, caption: str) -> TextTable:
        datasets, main = self._models.datasets, self._metrics[0]
        header = [f"{main.label} on {data.name}" for data in datasets] if len(datasets) > 1 else []
        cells = [
            [f"{FUSED}: {recipe}" if label == FUSED else label]
            + [_mean([one], main) for one in scores[: len(header)]]
            + [_mean(scores, metric) for metric in self._metrics]
            for label, scores in rows.items()
        ]
        header += [f"Mean {metric.noun}" if header else metric.label for metric in self._metrics]
        return TextTable(title, ["Model", *header], cells, caption)


def _mean(scores: Sequence[Score | None], metric: Metric) -> str:
    return shown(_value(scores, metric), metric)


def _value(scores: Sequence[Score | None], metric: Metric) -> float:
    """The mean of `metric` over the data sets' `scores`. NaN if any lacks it, as an ensemble lacks scores of text."""
    return statistics.fmean(one.figures.get(metric.name, math.nan) if one else math.nan for one in scores)
