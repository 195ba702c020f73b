"""Show how far a run is, and how long it has left."""

import time
from datetime import timedelta
from typing import Any, TextIO

from fedalign.runs.metrics import METRICS, SCORES, lookup
from fedalign.util.progress import Bar

_LOG_SECONDS = 5.0

STREAM: TextIO | None = None
"""Where to draw, if not on standard error."""


class RoundProgress(Bar):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, done: int, rounds: int, *, shown: bool) -> None:
        super().__init__("starting", rounds, done, shown=shown, file=STREAM)
        self._first, self._done, self._rounds = done, done, rounds
        self._began, self._logged, self._score = time.monotonic(), 0.0, ""

    def within_round(self, share: float) -> None:
        self.update(self._done + share)

    def round_done(self, line: dict[str, Any]) -> None:
        self._done, now = line["round"], time.monotonic()
        for score in (METRICS[name] for name in SCORES if name in line):
            self._score = f"{score.noun} {score.format.text(lookup(line, score.path))}, "
        status = f"round {self._done}/{self._rounds}: {self._score}"
        self.update(self._done, label=status.rstrip(":, "))
        if not self.is_live and (self._done == self._rounds or now - self._logged >= _LOG_SECONDS):
            left = (now - self._began) * (self._rounds - self._done) / (self._done - self._first)
            self.say(f"{status}{timedelta(seconds=round(left))} left")
            self._logged = now
