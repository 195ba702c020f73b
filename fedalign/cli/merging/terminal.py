"""Print a command's tables, warnings and progress."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fedalign.data.batching import Passes
from fedalign.fusion.scoring import Batch, Batches
from fedalign.report.text import Table
from fedalign.util.progress import Bar


class Terminal:
    """Keeps the warnings for the report. With `quiet`, standard output is left to the caller."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._stream = sys.stderr if quiet else sys.stdout
        self.warnings: list[str] = []

    def say(self, text: str) -> None:
        print(text, file=self._stream, flush=True)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
                print(f"warning: {warning}", file=sys.stderr, flush=True)

    def table(self, table: Table) -> None:
        """Plain columns that are never wrapped or cut, so that a path can be copied and a log searched."""
        widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
        self.say(f"{table.title}. {table.caption}")
        for row in (table.header, *table.rows):
            cells = [
                cell.ljust(width) if index < table.text_columns else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ]
            self.say("  " + "  ".join(cells).rstrip())
        self.say("")

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """Yields the function to call after each step."""
        with Bar(label, total) as bar:
            yield bar.advance

    @contextmanager
    def counting(self, label: str, batches: Batches, passes: int) -> Iterator[Batches]:
        """Yields `batches`, with each pass over them moving a progress bar."""
        with self.progress(label, passes) as advance:

            def one_pass() -> Iterator[Batch]:
                yield from batches
                advance()

            yield Passes(one_pass)
