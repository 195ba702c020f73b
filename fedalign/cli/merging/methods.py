"""What `fedalign fuse --method` may name, and the merged models that each offers to choose from."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedalign.cli.merging.parents import Parents
from fedalign.config.base import OneOf
from fedalign.errors import InputError
from fedalign.fusion import average, input_moments
from fedalign.fusion.dare import dropped_agreeing_mean, dropped_sum
from fedalign.fusion.deltas import MergedDelta, Rule, check_density, check_scale, checked_weights
from fedalign.fusion.regmean import LeastSquares, check_ridge
from fedalign.fusion.states import State, normalised
from fedalign.fusion.task_arithmetic import weighted_sum
from fedalign.fusion.ties import trimmed_agreeing_mean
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
class Method:
    """A way to merge, with the values to try for each of its settings. `rule` is None for the mean and RegMean."""

    name: str
    rule: Rule | None
    weights: list[float]
    grids: dict[str, list[float]]

    @property
    def shares(self) -> list[float]:
        """The models' parts in a mean."""
        return normalised([abs(weight) for weight in self.weights], len(self.weights))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grids.values()))

    def candidates(self, parents: Parents, states: Sequence[State]) -> Iterator[tuple[dict[str, float], State]]:
        """Each setting, and the model that it makes of the aligned `states`."""
        if self.rule:
            yield from self._by_deltas(self.rule, parents, states)
        elif self.name == "mean":
            yield {}, average(states, self.weights)
        else:
            problem = LeastSquares()
            for parent, state, share in zip(parents.models, states, self.shares, strict=True):
                parents.model.load_state_dict(state)
                problem.add(state, input_moments(parents.model, parent.task.data.calibration()), share)
            mean = average(states, self.weights)
            for ridge in self.grids["ridge"]:
                yield {"ridge": ridge}, problem.solve(mean, ridge)

    def _by_deltas(
        self, rule: Rule, parents: Parents, states: Sequence[State]
    ) -> Iterator[tuple[dict[str, float], State]]:
        base, seed = parents.base or average(states, self.shares), parents.bench.config.seed
        for options in [{"density": density} for density in self.grids.get("density", ())] or [{}]:
            with seeded_globals(seed, "merge"):
                delta = MergedDelta(
                    rule, base, states, self.weights, seed=seed, options=options, averaged=parents.averaged
                )
            for scale in self.grids["scale"]:
                yield {"scale": scale, **options}, delta.at(scale)
            del delta


def chosen_method(
    name: str, weights: Sequence[float] | None, models: int, given: Mapping[str, Sequence[float]]
) -> Method:
    """The method of that `name`, for so many `models`. `given` has the values of --scale, --density and --ridge."""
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
    return Method(name, rule, checked_weights(weights, models), grids)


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
