"""Show how far a run is, and how long it has left."""

import time
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 5.0

STREAM: TextIO | None = None
"""Where to draw, if not on standard error."""


class RoundProgress:
    """A bar on a terminal, and a line now and then in a log. It starts no thread, since workers fork after it."""

    def __init__(self, done: int, rounds: int, *, shown: bool) -> None:
        self._first, self._done, self._rounds, self._shown = done, done, rounds, shown
        self._console = Console(file=STREAM, stderr=True, highlight=False, markup=False)
        self._live = shown and self._console.is_terminal
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, disable=not self._live)
        self._task = self._bar.add_task("starting", total=rounds, completed=done, status="")
        self._began, self._drawn, self._accuracy = time.monotonic(), 0.0, ""

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    def within_round(self, share: float) -> None:
        if self._live:
            self._draw(self._done + share, _REDRAW_SECONDS)

    def round_done(self, line: dict[str, Any]) -> None:
        self._done = line["round"]
        if "accuracy" in line:
            self._accuracy = f"accuracy {line['accuracy']:.1%}, "
        if self._shown:
            pause = _REDRAW_SECONDS if self._live else _LOG_SECONDS
            self._draw(self._done, 0.0 if self._done == self._rounds else pause)

    def _draw(self, done: float, pause: float) -> None:
        now = time.monotonic()
        if now - self._drawn < pause or done <= self._first:
            return
        self._drawn = now
        left = timedelta(seconds=round((now - self._began) * (self._rounds - done) / (done - self._first)))
        title, status = f"round {self._done}/{self._rounds}", f"{self._accuracy}{left} left"
        if self._live:
            self._bar.update(self._task, description=title, completed=done, status=status, refresh=True)
        else:
            self._console.print(f"{title}: {status}")
