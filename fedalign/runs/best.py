"""A run's best round by its validation score, and whether its patience has run out. No test score is read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fedalign.config import Config
from fedalign.errors import InputError
from fedalign.runs.metrics import lookup, main_score

State = dict[str, Tensor]


class BestRound:
    """Follows a run's lines of metrics. Under `eval.ema` it judges the moving average. A tie keeps the earlier round.

    A run's last round is scored whatever `eval.every` says, and a longer run would not have scored it. So that a run
    can be extended exactly, such a round counts only while it is the last.

    Attributes:
        model: The weights of the best of the regularly scored rounds, which a checkpoint keeps.
    """

    def __init__(self, config: Config) -> None:
        score = main_score(config)
        self._path = f"{'' if config.eval.ema is None else 'ema_'}validation_{score.path}"
        self._sign, self._every, self._patience = score.sign, config.eval.every, config.eval.patience
        # The scores of different tasks do not compare.
        self._is_judged = config.stream.name == "none"
        self._best: dict[str, Any] = {}
        self._last: dict[str, Any] = {}
        self._scorings_since = 0
        self.model: State | None = None

    def add(self, line: dict[str, Any]) -> None:
        """Take in the next round's `line`."""
        self._last = line
        if self._is_regular(line["round"]):
            self._scorings_since += 1
            if self._improves(line):
                self._best, self._scorings_since = line, 0

    def keep(self, model: Callable[[], State]) -> None:
        """If the last line that was added is the best, keep the weights that `model` returns."""
        if self._best is self._last:
            self.model = model()

    def result(self, last_model: State) -> tuple[int, State] | None:
        """The best round and its weights, if they are known. `last_model` has the weights of the last line."""
        if self._best is self._last or self._improves(self._last):
            return self._last["round"], last_model
        return (self._best["round"], self.model) if self.model else None

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self._scorings_since >= self._patience

    def is_last_chance(self, number: int) -> bool:
        """Whether the next round, `number`, ends the run unless it improves."""
        return self._is_regular(number) and self._scorings_since + 1 == self._patience

    def ends_with(self, line: dict[str, Any]) -> bool:
        """Whether the next round, whose metrics are `line`, uses up the patience.

        Raises InputError if it does so only because the validation score has never been defined.
        """
        ends = self.is_last_chance(line["round"]) and not self._improves(line)
        if ends and not self._best:
            raise InputError(
                f"eval.patience goes by {self._path}, which is undefined, as when the validation split lacks a class; "
                "raise data.validation, or choose another eval.by"
            )
        return ends

    def _is_regular(self, number: int) -> bool:
        return self._every > 0 and number % self._every == 0

    def _improves(self, line: dict[str, Any]) -> bool:
        value, best = lookup(line, self._path), lookup(self._best, self._path)
        return self._is_judged and value is not None and (best is None or self._sign * (value - best) > 0)
