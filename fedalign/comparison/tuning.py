"""Choose an arm's candidate from its tuning runs. The test set is never read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from fedalign.comparison.folder import Outcome, Outcomes
from fedalign.comparison.plan import Candidate, Row
from fedalign.report.series import Window, judged_path, keeps_local
from fedalign.runs.metrics import client_metrics, main_score
from fedalign.runs.record import Run


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    status: str
    score: float | None


@dataclass(frozen=True)
class Tuning:
    trials: list[Trial]
    chosen: Candidate | None
    judged_by: str = ""
    outcomes: list[Outcome] = field(default_factory=list, repr=False)

    def edges(self) -> list[tuple[str, str]]:
        """Each numeric key whose chosen value is the "lowest" or the "highest" tried."""
        edges = []
        for key, value in self.chosen.values.items() if self.chosen else ():
            tried = [trial.candidate.values[key] for trial in self.trials]
            if all(type(other) in (int, float) for other in tried) and value in (min(tried), max(tried)):
                edges.append((key, "lowest" if value == min(tried) else "highest"))
        return edges


def choose(row: Row, outcomes: Outcomes) -> Tuning:
    """The best mean over the tuning seeds, the first listed on a tie. One diverged seed rules a candidate out.

    Nothing is chosen while a tuning run is unfinished or has failed, since that candidate might have won.
    """
    if len(row.candidates) == 1:
        return Tuning([], row.candidates[0])
    results = [[outcomes[name] for name in candidate.tuning] for candidate in row.candidates]
    cells = [outcome for seeds in results for outcome in seeds]
    runs = [outcome.run for outcome in cells if outcome.run]
    window = Window.common_to(runs)
    trials = [_trial(candidate, seeds, window) for candidate, seeds in zip(row.candidates, results, strict=True)]
    scored = [trial for trial in trials if trial.score is not None]
    if not scored or any(trial.status in ("failed", "unfinished") for trial in trials):
        return Tuning(trials, None, outcomes=cells)
    score = main_score(runs[0].config)
    best = max(scored, key=lambda trial: score.sign * (trial.score or 0))
    split = "training" if _judged_on(runs[0]) == score.path else "validation"
    split = f"the clients' mean {split}" if _judged_on(runs[0]).startswith("client") else split
    return Tuning(trials, best.candidate, f"{split} {score.noun}, {window.name()}", cells)


def _trial(candidate: Candidate, seeds: Sequence[Outcome], window: Window) -> Trial:
    for status in ("diverged", "failed", "unfinished"):
        if any(outcome.status == status for outcome in seeds):
            return Trial(candidate, status, None)
    runs = [outcome.run for outcome in seeds if outcome.run]
    scores = [window.last(run, judged_path(run, _judged_on(run))) for run in runs]
    known = [score for score in scores if score is not None]
    return Trial(candidate, "completed", fmean(known)) if known == scores else Trial(candidate, "failed", None)


def _judged_on(run: Run) -> str:
    score = main_score(run.config)
    if run.config.scores_training_set:
        return score.path
    # No client uses the mean of layers that each keeps.
    return client_metrics(score, "validation_")[0].path if keeps_local(run) else f"validation_{score.path}"
