"""The progress bar."""

import time
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_REDRAW_SECONDS = 0.25


class Bar:
    """A bar on a terminal, and lines of text anywhere. It starts no thread, so the process may still fork."""

    def __init__(
        self, label: str, total: float | None, done: int = 0, *, shown: bool = True, file: TextIO | None = None
    ) -> None:
        console = Console(file=file, stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False)
        self.is_live, self._drawn = shown and console.is_terminal, 0.0
        self._progress = Progress(
            *(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=600,
        )
        self._task = self._progress.add_task(label, total=total, completed=done)

    def advance(self, steps: float = 1) -> None:
        self.update(self._progress.tasks[0].completed + steps)

    def update(self, done: float, *, total: float | None = None, label: str | None = None) -> None:
        if self.is_live:
            self._progress.update(self._task, completed=done, total=total, description=label)
            if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
                self._progress.refresh()
                self._drawn = time.monotonic()

    def say(self, text: str) -> None:
        self._progress.console.print(text, soft_wrap=True)

    def __enter__(self) -> Self:
        if self.is_live:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.is_live:
            self._progress.stop()
