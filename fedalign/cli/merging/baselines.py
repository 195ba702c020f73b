"""A merged model's test scores, beside those of its parents, their mean and their ensemble."""

import math
import statistics
from collections.abc import Sequence

from fedalign.cli.merging.parents import Parents
from fedalign.cli.merging.results import number
from fedalign.fusion import Score
from fedalign.fusion.states import State
from fedalign.report.text import MISSING, Table, percent

PLAIN_MEAN, ENSEMBLE, FUSED = "Plain mean", "Ensemble", "Fused"


class Comparison:
    """A row for each model, with its score on each data set, or None where it lacks some of the classes."""

    def __init__(self, parents: Parents) -> None:
        self._parents = parents
        self.rows: dict[str, Sequence[Score | None]] = {}
        for index, parent in enumerate(parents.models, start=1):
            parents.model.load_state_dict(parent.member.state)
            self.rows[f"{index}. {parent.member.name}"] = [
                parent.member.score
                if task is parent.task
                else task.score(parents.model)
                if parent.knows(task)
                else None
                for task in parents.tasks
            ]
        self._ensemble = [parents.ensemble(task) for task in parents.tasks]

    def add(self, label: str, state: State) -> list[Score]:
        self._parents.model.load_state_dict(state)
        self.rows[label] = scores = [task.score(self._parents.model) for task in self._parents.tasks]
        return scores

    def facts(self) -> dict[str, str]:
        rows, metric = self.rows | {ENSEMBLE: self._ensemble}, self._metrics[0]
        return {
            f"{label}, {metric}": _mean(rows[label], metric) for label in (FUSED, PLAIN_MEAN, ENSEMBLE) if label in rows
        }

    def table(self, recipe: str) -> Table:
        tasks, rows = self._parents.tasks, self.rows | {ENSEMBLE: self._ensemble}
        rows[f"{FUSED}: {recipe}"] = rows.pop(FUSED)
        header = [f"{self._metrics[0].capitalize()} on {task.name}" for task in tasks] if len(tasks) > 1 else []
        cells = [
            [label, *(_mean([one], self._metrics[0]) for one in scores[: len(header)])]
            + [_mean(scores, metric) for metric in self._metrics]
            for label, scores in rows.items()
        ]
        header += [f"Mean {metric}" if header else metric.capitalize() for metric in self._metrics]
        counts = " and ".join(f"{score.examples:,}" for score in self._ensemble)
        caption = f"On all {counts} test {self._parents.bench.scored}. The ensemble runs every model."
        if any(task.logits is not None for task in tasks):
            caption += " On each data set, a model chooses among that set's classes."
        caption += " BatchNorm is re-estimated in all." * self._parents.has_batchnorm
        return Table("Comparison", ["Model", *header], cells, caption)

    @property
    def _metrics(self) -> list[str]:
        return ["loss"] if math.isnan(self._ensemble[0].accuracy) else ["accuracy", "loss"]


def _mean(scores: Sequence[Score | None], metric: str) -> str:
    if None in scores:
        return MISSING
    mean = statistics.fmean(getattr(score, metric) for score in scores)
    return percent(mean, 2) if metric == "accuracy" else number(mean)
