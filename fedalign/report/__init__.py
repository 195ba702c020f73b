"""Self-contained HTML reports."""

from collections.abc import Sequence
from pathlib import Path

from fedalign.runs.record import RunRecord

__all__ = ["write_run_report"]


def write_run_report(runs: Sequence[RunRecord], path: Path, *, figures: Path | None = None) -> None:
    """Write a self-contained HTML report to the file `path`, with `runs` (one or more, from `load_run`) overlaid.

    With `figures`, each chart is also written to that folder as a PDF.
    """
    from fedalign.report.runs import build_page  # Matplotlib takes a second to import

    page = build_page(runs)
    page.write(Path(path))
    if figures:
        page.write_figures(Path(figures))
