"""Say when always guessing the commonest class would score about as well as a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from fedalign.report.series import Window
from fedalign.report.text import printable
from fedalign.runs.metrics import METRICS, Metric, lookup, main_score
from fedalign.runs.record import RunRecord

# A model is no better than the guess if it gains under two points, and under a fifth of what is left to gain.
_LEAST_GAIN, _LEAST_PART = 0.02, 0.2


@dataclass(frozen=True)
class Guess:
    """The `value` of `score` for always giving `answer`."""

    answer: str
    score: Metric
    value: float

    def sentence(self, models: str) -> str:
        return (
            f"Always guessing {self.answer} would score {self.score.format.text(self.value)} in {self.score.noun}, "
            f"about as well as {models} or better."
        )


def rival_guess(runs: Sequence[RunRecord], window: Window, *, by_client: bool) -> Guess | None:
    """The guess, if the mean of `runs` over `window` is not clearly better. `by_client`: each client has its own guess.

    It goes by the runs' main score where a guess has one, and else by accuracy.
    """
    if not runs:
        return None
    for score in (main_score(runs[0].config), METRICS["accuracy"]):
        guesses = [lookup(run.summary, f"baseline.{'client_' if by_client else ''}{score.name}") for run in runs]
        scores = [window.last(run, score.path) for run in runs]
        known = [
            (guess, own) for guess, own in zip(guesses, scores, strict=True) if guess is not None and own is not None
        ]
        if len(known) == len(runs):
            guess, own = map(fmean, zip(*known, strict=True))
            is_near = score.sign * (own - guess) <= _margin(score, guess)
            return Guess(_answer(runs, by_client), score, guess) if is_near else None
    return None


def _margin(score: Metric, guess: float) -> float:
    if score.better == "higher" and 0 <= guess <= 1:
        return min(_LEAST_GAIN, _LEAST_PART * (1 - guess))
    return _LEAST_GAIN * abs(guess)


def _answer(runs: Sequence[RunRecord], by_client: bool) -> str:
    if by_client:
        return "each client's commonest class"
    if runs[0].config.data.task == "multi-label":
        return "each label's commoner value"
    first, *others = {run.summary["baseline"].get("class") for run in runs}
    return "the commonest class" if others or first is None else f"the commonest class (“{printable(str(first))}”)"
