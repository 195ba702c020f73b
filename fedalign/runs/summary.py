"""The entries of summary.json that come from the metrics."""

import json
import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fedalign.runs.metrics import lookup, usual_scores

_MOST_CLOSING_ROUNDS = 5
_GROUPS = ("seen", "unseen")


def closing_length(steps: int, most: int = _MOST_CLOSING_ROUNDS) -> int:
    """How many of a run's last rounds or tasks its closing mean covers: `most`, but no more than a fifth of `steps`.

    Examples:
        >>> [closing_length(rounds) for rounds in (1, 9, 10, 24, 25, 400)]
        [1, 1, 2, 4, 5, 5]
    """
    return max(1, min(most, steps // 5))


class Totals:
    """Keeps what the summary needs, so that memory does not grow with the rounds.

    Args:
        score: The name of the main score.
        scores: The names of all the run's scores, if it has more than the usual ones.
    """

    def __init__(self, score: str = "accuracy", scores: Sequence[str] = ()) -> None:
        self._score, self._scores = score, scores or [one.name for one in usual_scores(is_regression=score == "rmse")]
        self._last: deque[dict[str, Any]] = deque(maxlen=_MOST_CLOSING_ROUNDS)
        self._seconds = 0.0

    def add(self, line: dict[str, Any]) -> None:
        self._last.append(line)
        self._seconds += line.get("seconds", 0.0)

    def figures(self) -> dict[str, Any]:
        """The rounds, seconds and ε so far, and the `scores`."""
        last = self._last[-1] if self._last else {"round": 0}
        # A private run logs no times.
        seconds = {"seconds": round(self._seconds, 4)} if "seconds" in last else {}
        epsilon = {"epsilon": last["epsilon"]} if "epsilon" in last else {}
        return {"rounds": last["round"]} | seconds | self.scores() | epsilon

    def scores(self) -> dict[str, Any]:
        """The last round's scores, and the `means`."""
        last = self._last[-1] if self._last else {}
        return {key: last.get(key) for key in self._keys()} | self.means()

    def means(self) -> dict[str, Any]:
        """Each score's closing mean, with the number of rounds that it covers, and its mean over the last five."""
        length = closing_length(self._last[-1]["round"] if self._last else 0)
        if self._mean(self._score, length) is None and self._mean(f"validation_{self._score}", length) is None:
            length = 1
        means: dict[str, Any] = {"closing_rounds": length}
        for key in self._keys():
            means |= {f"{key}_closing": self._mean(key, length), f"{key}_last5": self._mean(key, 5)}
        return means

    def _keys(self) -> list[str]:
        keys = [split + name for name in self._scores for split in ("", "validation_")]
        optional = [*(f"ema_{key}" for key in keys), *(f"{who}_{name}" for name in self._scores for who in _GROUPS)]
        return keys + [key for key in optional if any(key in line for line in self._last)]

    def _mean(self, key: str, length: int) -> float | None:
        """None unless each of the last `length` rounds was scored."""
        values = [value for line in list(self._last)[-length:] if (value := lookup(line, key)) is not None]
        return fmean(values) if len(values) == length else None


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON: a value that is not finite becomes null."""
    return json.dumps(_finite(content), indent=indent, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
