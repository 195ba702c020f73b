"""Self-contained HTML reports."""

from collections.abc import Sequence
from pathlib import Path

from fedalign.runs.record import Run

__all__ = ["write_run_report"]


def write_run_report(runs: Sequence[Run], path: Path) -> None:
    """Write one page for a run, or for several runs overlaid."""
    from fedalign.report.runs import build_page  # Matplotlib takes a second to import

    build_page(runs).write(Path(path))
