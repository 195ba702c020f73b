"""Choose an arm's candidate from its tuning runs. The test set is never read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from fedalign.comparison.folder import CellOutcome, Outcomes
from fedalign.comparison.plan import Candidate, Plan, Row
from fedalign.report.series import Window, as_judged, keeps_local
from fedalign.runs.metrics import METRICS, main_score
from fedalign.runs.record import RunRecord


@dataclass(frozen=True)
class Trial:
    """How a candidate did on the tuning seeds."""

    candidate: Candidate
    status: str
    score: float | None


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
        """Each numeric key whose chosen value is the "lowest" or the "highest" tried."""
        edges = []
        for key, value in self.chosen.values.items() if self.chosen else ():
            tried = [trial.candidate.values[key] for trial in self.trials]
            if all(type(other) in (int, float) for other in tried) and value in (min(tried), max(tried)):
                edges.append((key, "lowest" if value == min(tried) else "highest"))
        return edges


def choose(plan: Plan, row: Row, outcomes: Outcomes) -> Tuning:
    """Choose the candidate with the best mean over the tuning seeds, or on a tie the first that is listed.

    One diverged seed rules a candidate out. Nothing is chosen while a tuning run is unfinished or has failed, since
    that candidate might have won.
    """
    if len(row.candidates) == 1:
        return Tuning([], row.candidates[0])
    results = [[outcomes[name] for name in candidate.tuning] for candidate in row.candidates]
    cells = [outcome for seeds in results for outcome in seeds]
    by_client = plan.by_client or any(keeps_local(outcome.run.config) for outcome in cells if outcome.run)
    runs = {outcome.path: as_judged(outcome.run, by_client=by_client) for outcome in cells if outcome.run}
    window = Window.common_to(list(runs.values()))
    trials = [_trial(one, seeds, runs, window) for one, seeds in zip(row.candidates, results, strict=True)]
    if not runs or any(trial.status in ("failed", "unfinished") for trial in trials):
        return Tuning(trials, None, outcomes=cells)
    split = "training" if next(iter(runs.values())).config.scores_training_set else "validation"
    judged_by = f"{split} {METRICS[plan.score].noun}, {window.name()}"
    return Tuning(trials, _best(plan, trials), f"the clients' mean {judged_by}" if by_client else judged_by, cells)


def among_trained(plan: Plan, tuning: Tuning, outcomes: Outcomes) -> Tuning:
    """`tuning`, with the best candidate that has results in place of a chosen candidate that has none yet."""

    def has_results(candidate: Candidate) -> bool:
        return any(outcomes[name].status != "unfinished" for name in candidate.reported)

    if tuning.chosen is None or has_results(tuning.chosen):
        return tuning
    trained = _best(plan, [trial for trial in tuning.trials if has_results(trial.candidate)])
    return replace(tuning, chosen=trained, untrained_best=tuning.chosen) if trained else tuning


def _best(plan: Plan, trials: Sequence[Trial]) -> Candidate | None:
    sign, scored = METRICS[plan.score].sign, [trial for trial in trials if trial.score is not None]
    return max(scored, key=lambda trial: sign * (trial.score or 0)).candidate if scored else None


def _trial(candidate: Candidate, seeds: Sequence[CellOutcome], runs: Mapping[Path, RunRecord], window: Window) -> Trial:
    for status in ("diverged", "failed", "unfinished"):
        if any(outcome.status == status for outcome in seeds):
            return Trial(candidate, status, None)
    scores = [window.last(run, _tuning_path(run)) for run in (runs[outcome.path] for outcome in seeds)]
    known = [score for score in scores if score is not None]
    return Trial(candidate, "completed", fmean(known)) if known == scores else Trial(candidate, "failed", None)


def _tuning_path(run: RunRecord) -> str:
    path = main_score(run.config).path
    return path if run.config.scores_training_set else f"validation_{path}"
