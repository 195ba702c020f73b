"""Self-contained HTML reports."""

from collections.abc import Sequence
from pathlib import Path

from fedalign.runs.record import Run

__all__ = ["write_run_report"]


def write_run_report(runs: Sequence[Run], path: Path) -> None:
    """Write a self-contained HTML report to the file `path`, with `runs` (one or more, from `load_run`) overlaid."""
    from fedalign.report.runs import build_page  # Matplotlib takes a second to import

    build_page(runs).write(Path(path))
