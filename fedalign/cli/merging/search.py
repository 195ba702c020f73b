"""Choose a merge's scale, density or ridge on validation data. The test set plays no part."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from fedalign.cli.merging.methods import Method
from fedalign.cli.merging.parents import Parents
from fedalign.cli.merging.results import number
from fedalign.cli.merging.terminal import Terminal
from fedalign.fusion.states import State, snapshot
from fedalign.report.text import Table, percent


@dataclass(frozen=True)
class Trial:
    """One setting, with its mean scores over the data sets."""

    settings: dict[str, float]
    accuracy: float
    loss: float


@dataclass(frozen=True)
class Search:
    """Every trial, and what they were scored on. `varied` names the settings that had several values."""

    trials: list[Trial]
    varied: list[str]
    split: str
    examples: list[int]
    by_loss: bool

    @property
    def best(self) -> Trial:
        """Of the highest accuracy, and among equals of the lowest loss."""
        return min(self.trials, key=self._rank)

    @property
    def has_accuracy(self) -> bool:
        return not math.isnan(self.best.accuracy)

    @property
    def split_name(self) -> str:
        return "Validation" if self.split == "validation" else "Training"

    @property
    def conditions(self) -> str:
        examples = " and ".join(f"{count:,}" for count in self.examples)
        metric = "mean " * (len(self.examples) > 1) + ("loss" if self.by_loss else "accuracy")
        return (
            f"The {' and '.join(self.varied)} with the best {metric} on {examples} {self.split_name.lower()} examples."
        )

    def rows(self) -> dict[str, list[Trial]]:
        """The trials that differ only in the first of `varied`, under a label."""
        rows: dict[str, list[Trial]] = {}
        for trial in self.trials:
            label = described({name: trial.settings[name] for name in self.varied[1:]})
            rows.setdefault(label or ("loss" if self.by_loss else "accuracy"), []).append(trial)
        return rows

    def table(self) -> Table:
        across, rows = self.varied[0], self.rows()
        header = [across.capitalize(), *(f"{trial.settings[across]:g}" for trial in next(iter(rows.values())))]
        cells = [
            [label, *(number(trial.loss) if self.by_loss else percent(trial.accuracy) for trial in trials)]
            for label, trials in rows.items()
        ]
        row, column = divmod(self.trials.index(self.best), len(header) - 1)
        caption = f"{self.conditions} Chosen: {described(self.best.settings)}."
        return Table("Search", header, cells, caption, bold=frozenset({(row, column + 1)}))

    def at_edges(self) -> Iterator[str]:
        for name in self.varied:
            values, best = [trial.settings[name] for trial in self.trials], self.best.settings[name]
            # No density is above 1, and no ridge below 0.
            if best in (min(values), max(values)) and (name, best) not in (("density", 1), ("ridge", 0)):
                end = "lowest" if best == min(values) else "highest"
                yield f"the best {name}, {best:g}, is the {end} that was tried; list others with --{name}"

    def _rank(self, trial: Trial) -> tuple[float, float]:
        return 0 if self.by_loss else -trial.accuracy, trial.loss if math.isfinite(trial.loss) else math.inf


def described(settings: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in settings.items())


def run_search(
    parents: Parents, method: Method, models: Iterable[tuple[dict[str, float], nn.Module]], terminal: Terminal
) -> tuple[Search, State]:
    """Score each of `models`, which are the candidates of `method`. Returns the best one's state too."""
    # Other data's validation examples may be among those that the models trained on.
    tasks = parents.own_tasks
    split = "validation" if all(task.data.size("validation") for task in tasks) else "train"
    limit = parents.bench.config.barrier.examples if split == "train" else None
    varied = [name for name, values in method.grids.items() if len(values) > 1]
    terminal.warn(parents.doubts_of_choice(varied[0], split))
    sizes = [min(task.data.size(split), limit or task.data.size(split)) for task in tasks]
    search, best = Search([], varied, split, sizes, by_loss=not parents.classes), State()
    with terminal.progress("Search", method.size) as advance:
        for settings, model in models:
            scores = [task.score(model, split, limit) for task in tasks]
            accuracy, loss = (statistics.fmean(getattr(one, key) for one in scores) for key in ("accuracy", "loss"))
            search.trials.append(trial := Trial(settings, accuracy, loss))
            if search.best is trial:
                best = snapshot(model)
            advance()
    terminal.warn(search.at_edges())
    return search, best
