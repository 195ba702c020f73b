"""Choose an arm's candidate from its tuning runs. The test set is never read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from fedalign.comparison.folder import CellOutcome, Outcomes
from fedalign.comparison.plan import Candidate, Plan, Row
from fedalign.report.series import Window, as_judged
from fedalign.runs.metrics import main_score
from fedalign.runs.record import RunRecord

# A score this near to a constant guess's, as a share of the way to 0 or 1, is within the noise of a validation split.
_NEAR_CHANCE = 0.15
_DOMINANT = 0.6


@dataclass(frozen=True)
class Trial:
    """How a candidate did on the tuning seeds. The trial with the largest `merit` is the best."""

    candidate: Candidate
    status: str
    score: float | None
    merit: tuple[float, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Tuning:
    """An arm's trials, and the candidate that they chose. An arm that is not tuned has no trials."""

    trials: list[Trial]
    chosen: Candidate | None
    judged_by: str = ""
    outcomes: list[CellOutcome] = field(default_factory=list, repr=False)
    untrained_best: Candidate | None = None
    """A candidate that scores better than the chosen one, but has not been trained on the reported seeds."""

    def edges(self) -> list[tuple[str, str]]:
        """Each numeric key whose chosen value is the "lowest" or the "highest" tried, though it could go further."""
        if self.chosen is None:
            return []
        rivals = [one.candidate.values for one in self.trials if words_of(one.candidate) == words_of(self.chosen)]
        return [
            (key, side)
            for key, value in self.chosen.values.items()
            for side, end in (("lowest", min), ("highest", max))
            if is_number(value) and value == end(rival[key] for rival in rivals)
            if (key, side) not in self.chosen.bounds
        ]


def choose(plan: Plan, row: Row, outcomes: Outcomes) -> Tuning:
    """Choose the candidate with the best mean over the tuning seeds. In a search, the lower loss breaks a tie.

    One seed that diverged, or whose score is undefined, rules a candidate out. Nothing is chosen while a tuning run
    is unfinished or has failed, since that candidate might have won.
    """
    if not row.candidates[0].tuning:
        return Tuning([], row.candidates[0])
    results = [_counted([outcomes[name] for name in candidate.tuning]) for candidate in row.candidates]
    cells = [outcome for seeds in results for outcome in seeds]
    by_client = plan.by_client or any(outcome.run.config.is_personalised for outcome in cells if outcome.run)
    runs = {outcome.path: as_judged(outcome.run, by_client=by_client) for outcome in cells if outcome.run}
    # A tuning run logs no test score, and a window is made of the rounds that have a run's main score.
    runs = {path: _as_if_tested(run) for path, run in runs.items()}
    window = Window.common_to(list(runs.values()))
    trials = [_trial(plan, row, place, seeds, runs, window) for place, seeds in enumerate(results)]
    if any(candidate.was_found for candidate in row.candidates):
        trials.sort(key=_by_value)
    if not runs or any(trial.status in ("failed", "unfinished") for trial in trials):
        return Tuning(trials, None, outcomes=cells)
    config, best = next(iter(runs.values())).config, best_trial(trials)
    split = "training" if config.scores_training_set else "validation"
    judged_by = f"{split} {main_score(config).noun}, {window.name()}"
    if best is None:
        error = f"no candidate has a {split} {main_score(config).noun}; a small data.validation may leave it undefined"
        failed = [replace(trial, status="failed") if trial.status == "unscored" else trial for trial in trials]
        return Tuning(failed, None, outcomes=[*cells, CellOutcome(cells[0].path, "failed", error=error)])
    return Tuning(trials, best.candidate, f"the clients' mean {judged_by}" if by_client else judged_by, cells)


def among_trained(plan: Plan, tuning: Tuning, outcomes: Outcomes) -> Tuning:
    """`tuning`, with the best candidate that has results in place of a chosen candidate that has none yet."""

    def has_results(candidate: Candidate) -> bool:
        return any(outcomes[name].status != "unfinished" for name in candidate.reported)

    if tuning.chosen is None or has_results(tuning.chosen):
        return tuning
    trained = best_trial([trial for trial in tuning.trials if has_results(trial.candidate)])
    return replace(tuning, chosen=trained.candidate, untrained_best=tuning.chosen) if trained else tuning


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.score is not None), key=lambda trial: trial.merit, default=None)


def has_learnt(plan: Plan, trial: Trial, outcomes: Outcomes) -> bool:
    """False if the closing accuracy of `trial` is hardly above that of always guessing the commonest training class."""
    trained = (outcomes[name].run for name in trial.candidate.tuning)
    runs = [_as_if_tested(as_judged(run, by_client=False)) for run in trained if run]
    if plan.by_client or not runs[0].config.data.has_classes:
        return True
    counts = [sum(column) for column in zip(*runs[0].partition()["counts"], strict=True)]
    chance = max(counts) / sum(counts)
    # Where one class dominates, a model may do well by another metric with no better accuracy than a guess.
    if len(counts) == 1 or (plan.score != "accuracy" and chance > _DOMINANT):
        return True
    path = "accuracy" if runs[0].config.scores_training_set else "validation_accuracy"
    accuracy = _mean([Window.common_to(runs).last(run, path) for run in runs])
    return accuracy is None or accuracy - chance > _NEAR_CHANCE * min(chance, 1 - chance)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def words_of(candidate: Candidate) -> dict[str, Any]:
    """The values of `candidate` that are not numbers."""
    return {key: value for key, value in candidate.values.items() if not is_number(value)}


def _counted(seeds: list[CellOutcome]) -> list[CellOutcome]:
    """A diverged seed stops the candidate's others, so how far they got must decide nothing."""
    return [outcome for outcome in seeds if outcome.status == "diverged"][:1] or seeds


def _as_if_tested(run: RunRecord) -> RunRecord:
    """`run`, with its validation scores in the place of its test scores."""
    if run.config.scores_training_set:
        return run
    paths = (main_score(run.config).path, "loss")
    return replace(run, metrics=[line | {one: line.get(f"validation_{one}") for one in paths} for line in run.metrics])


def _trial(
    plan: Plan, row: Row, place: int, seeds: Sequence[CellOutcome], runs: Mapping[Path, RunRecord], window: Window
) -> Trial:
    candidate = row.candidates[place]
    for status in ("diverged", "failed", "unfinished"):
        if any(outcome.status == status for outcome in seeds):
            return Trial(candidate, status, None)
    own = [runs[outcome.path] for outcome in seeds]
    score, loss = (_mean([window.last(run, path) for run in own]) for path in ("", "loss"))
    if score is None:
        return Trial(candidate, "unscored", None)
    # Where the score is flat, the loss still tells a search which way to step.
    slope = -math.inf if loss is None or plan.tune_steps == 0 else -loss
    merit = (main_score(own[0].config).sign * score, slope, -place)
    return Trial(candidate, "completed", score, merit)


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known == values else None


def _by_value(trial: Trial) -> tuple[str, list[float]]:
    return repr(words_of(trial.candidate)), list(filter(is_number, trial.candidate.values.values()))
