"""What `fedalign fuse --method` may name, and the search for a method's scale, density or ridge."""

import inspect
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fedalign.cli.merging.judging import Judging
from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.outputs import Terminal
from fedalign.cli.merging.unseen import UnseenExamples
from fedalign.config.base import OneOf
from fedalign.errors import InputError
from fedalign.fusion import average, input_moments, score
from fedalign.fusion.deltas import (
    MergedDelta,
    Rule,
    check_density,
    check_scale,
    checked_weights,
    dropped_agreeing_mean,
    dropped_sum,
    trimmed_agreeing_mean,
    weighted_sum,
)
from fedalign.fusion.regmean import LeastSquares, check_ridge
from fedalign.fusion.states import State, normalised, snapshot
from fedalign.report.text import TextTable
from fedalign.runs.metrics import ACCURACY, LOSS, Metric
from fedalign.seeding import seeded_globals
from fedalign.util.imports import load_object

RULES: dict[str, Rule] = {
    "task-arithmetic": weighted_sum,
    "ties": trimmed_agreeing_mean,
    "dare": dropped_sum,
    "dare-ties": dropped_agreeing_mean,
}
METHODS = ("mean", *RULES, "regmean")
SCALES = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0)
DENSITIES = (0.1, 0.2, 0.5, 1.0)
RIDGES = (0.001, 0.01, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class MergeMethod:
    """A way to merge, with the values to try for each of its settings. `rule` is None for the mean and RegMean."""

    name: str
    rule: Rule | None
    weights: list[float]
    grids: dict[str, list[float]]

    @property
    def shares(self) -> list[float]:
        """The models' weights in a mean, which sum to one."""
        return normalised([abs(weight) for weight in self.weights], len(self.weights))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grids.values()))

    @property
    def varied(self) -> list[str]:
        """The settings that have several values to choose from."""
        return [name for name, values in self.grids.items() if len(values) > 1]

    def candidates(self, models: ModelSet, states: Sequence[State]) -> Iterator[tuple[dict[str, float], State]]:
        """Each combination of settings, and the merge of the aligned `states` that it gives."""
        if self.rule:
            yield from self._by_deltas(self.rule, models, states)
        elif self.name == "mean":
            yield {}, average(states, self.weights)
        else:
            problem = LeastSquares()
            for member, state, share in zip(models.members, states, self.shares, strict=True):
                models.model.load_state_dict(state)
                problem.add(state, input_moments(models.model, member.data.training_sample()), share)
            mean = average(states, self.weights)
            for ridge in self.grids["ridge"]:
                yield {"ridge": ridge}, problem.solve(mean, ridge)

    def _by_deltas(
        self, rule: Rule, models: ModelSet, states: Sequence[State]
    ) -> Iterator[tuple[dict[str, float], State]]:
        base, seed = models.base or average(states, self.shares), models.config.seed
        for options in [{"density": density} for density in self.grids.get("density", ())] or [{}]:
            with seeded_globals(seed, "merge"):
                delta = MergedDelta(
                    rule, base, states, self.weights, seed=seed, options=options, averaged=models.averaged
                )
            for scale in self.grids["scale"]:
                yield {"scale": scale, **options}, delta.at(scale)
            del delta


def chosen_method(
    name: str, weights: Sequence[float] | None, models: int, given: Mapping[str, Sequence[float]]
) -> MergeMethod:
    """The method called `name`, for this many `models`. `given` has the values of --scale, --density and --ridge."""
    try:
        name = OneOf(METHODS, importable=True).match(name)
    except ValueError as error:
        raise InputError(f"--method {name}: {error}") from None
    rule = _own_rule(name) if ":" in name else RULES.get(name)
    usual: dict[str, Sequence[float]] = {"ridge": RIDGES} if name == "regmean" else {}
    if rule:
        weights = checked_weights(weights, models)
        # With this scale, task arithmetic is the mean.
        usual["scale"] = [*SCALES, float(f"{1 / sum(map(abs, weights)):.3g}")]
        if density := inspect.signature(rule).parameters.get("density"):
            is_fixed = len(given.get("scale", ())) == 1 and density.default is not density.empty
            usual["density"] = [density.default] if is_fixed else DENSITIES
    else:
        normalised(weights, models)
    if unused := given.keys() - usual.keys():
        raise InputError(f"--method {name} has no use for --{min(unused)}")
    for option, check in (("density", check_density), ("ridge", check_ridge), ("scale", check_scale)):
        for value in given.get(option, ()):
            check(value)
    grids = {option: sorted(set(given.get(option, values))) for option, values in usual.items()}
    return MergeMethod(name, rule, checked_weights(weights, models), grids)


def _own_rule(path: str) -> Rule:
    rule = load_object(path, "--method")
    try:
        signature = inspect.signature(rule)
        signature.bind("deltas", "weights", **dict.fromkeys(signature.parameters.keys() & {"density", "generator"}))
    except (TypeError, ValueError):
        raise InputError(
            f"--method: {path} should be a function of (deltas, weights), and perhaps `density` and `generator`"
        ) from None
    return rule


@dataclass(frozen=True)
class MergeTrial:
    """One combination of settings, with its mean scores over the data sets."""

    settings: dict[str, float]
    scores: dict[str, float]

    @property
    def loss(self) -> float:
        return self.scores["loss"]


@dataclass(frozen=True)
class Search:
    """Every trial, and what they were scored on. `varied` names the settings that had several values."""

    trials: list[MergeTrial]
    varied: list[str]
    examples: UnseenExamples
    by: Metric

    @property
    def best(self) -> MergeTrial:
        """The trial with the best score, and among equals the lowest loss."""
        return min(self.trials, key=self._rank)

    @property
    def drawn(self) -> list[Metric]:
        """The scores to draw."""
        usual = [LOSS] if math.isnan(self.best.scores["accuracy"]) else [ACCURACY, LOSS]
        return usual if self.by in usual else [self.by, *usual]

    @property
    def conditions(self) -> str:
        metric = self.by.noun
        if len(self.examples.batches) > 1:
            metric = f"mean {metric}"
        return f"The {' and '.join(self.varied)} with the best {metric} on {self.examples.phrase}."

    def rows(self) -> dict[str, list[MergeTrial]]:
        """The trials that differ only in the first of `varied`, under a label."""
        rows: dict[str, list[MergeTrial]] = {}
        for trial in self.trials:
            label = described({name: trial.settings[name] for name in self.varied[1:]})
            rows.setdefault(label or self.by.noun, []).append(trial)
        return rows

    def table(self) -> TextTable:
        across, rows = self.varied[0], self.rows()
        header = [across.capitalize(), *(f"{trial.settings[across]:g}" for trial in next(iter(rows.values())))]
        cells = [[label, *(self._text(trial) for trial in trials)] for label, trials in rows.items()]
        row, column = divmod(self.trials.index(self.best), len(header) - 1)
        caption = f"{self.conditions} Chosen: {described(self.best.settings)}."
        return TextTable("Search", header, cells, caption, bold=frozenset({(row, column + 1)}))

    def at_edges(self) -> Iterator[str]:
        """A note on each setting whose best value is the lowest or highest that was tried."""
        for name in self.varied:
            values, best = [trial.settings[name] for trial in self.trials], self.best.settings[name]
            # No density is above 1, and no ridge below 0.
            if best in (min(values), max(values)) and (name, best) not in (("density", 1), ("ridge", 0)):
                end = "lowest" if best == min(values) else "highest"
                yield f"the best {name}, {best:g}, is the {end} that was tried; list others with --{name}"

    def _rank(self, trial: MergeTrial) -> tuple[float, ...]:
        values = -self.by.sign * trial.scores[self.by.name], trial.loss
        return tuple(value if math.isfinite(value) else math.inf for value in values)

    def _text(self, trial: MergeTrial) -> str:
        value = trial.scores[self.by.name]
        return self.by.format.text(value if math.isfinite(value) else None)


def described(settings: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in settings.items())


def run_search(
    method: MergeMethod,
    candidates: Iterable[tuple[dict[str, float], nn.Module]],
    unseen: UnseenExamples,
    terminal: Terminal,
    judging: Judging,
) -> tuple[Search, State]:
    """Score the `candidates` of `method` on the `unseen` examples. Returns the search and the best model's state."""
    search, best = Search([], method.varied, unseen, judging.search_by), State()
    with terminal.progress("Search", method.size) as advance:
        for settings, model in candidates:
            scores = [score(model, batches, judging.deciding).figures for batches in unseen.batches]
            means = {key: statistics.fmean(one[key] for one in scores) for key in scores[0]}
            search.trials.append(trial := MergeTrial(settings, means))
            if search.best is trial:
                best = snapshot(model)
            advance()
    terminal.warn(search.at_edges())
    return search, best
