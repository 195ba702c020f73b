"""Mirror the metrics' numbers to TensorBoard."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


class TensorBoardLog:
    def __init__(self, folder: Path, first_round: int) -> None:
        self._folder, self._first_round = folder, first_round
        self._writer: Any = None

    def add(self, line: dict[str, Any]) -> None:
        # Opened late: it starts a thread, and by now the workers have forked.
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged past its checkpoint.
            self._writer = SummaryWriter(str(self._folder), purge_step=self._first_round)
        for tag, value in numbers(line):
            self._writer.add_scalar(tag, value, line["round"])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def numbers(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Every number in a line of metrics but the round, with its keys joined by slashes."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "round":
            yield prefix + key, value
