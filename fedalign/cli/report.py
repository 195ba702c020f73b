"""`fedalign report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedalign.errors import InputError

PageOption = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="The HTML file to write.")]


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or one comparison's folder.")],
    out: PageOption = None,
    pdf: Annotated[
        bool, typer.Option("--pdf", help="Also write each figure as a PDF, in plots/ beside the page.")
    ] = False,
) -> None:
    """Draw a run, overlay several, or redraw a comparison.

    One folder's page goes into that folder, and an overlay to runs/overlay.html.
    """
    from fedalign.comparison.folder import is_comparison
    from fedalign.report import write_run_report
    from fedalign.runs.record import PLOTS_FOLDER, REPORT_FILE, read_run

    folders = list({folder.expanduser().resolve(): folder.expanduser() for folder in folders}.values())
    default = folders[0] / REPORT_FILE if len(folders) == 1 else Path("runs", "overlay.html")
    path = page_path(out, default)
    comparisons = list(filter(is_comparison, folders))
    figures = path.with_name(PLOTS_FOLDER) if pdf else None
    if not comparisons:
        write_run_report([read_run(folder) for folder in folders], path, figures=figures)
    elif len(folders) == 1:
        _redraw(folders[0], path if out else None, figures)
    else:
        raise InputError(f"{comparisons[0]} is a comparison; give it alone, or overlay the runs in its cells folder")
    if figures:
        print(f"Figures: {figures}")
    print(f"Report: {path}")


def page_path(out: Path | None, default: Path) -> Path:
    """The file to write a page to. Only an .html file is replaced, so that a slip cannot cost a model or a config."""
    path = default if out is None else out.expanduser()
    if path.suffix.lower() in (".html", ".htm") and not path.is_dir():
        return path
    if path.is_dir() or not (path.suffix or path.exists()):
        return path / default.name
    raise InputError(f"--out needs a folder or a file that ends in .html, not {path}")


def _redraw(folder: Path, path: Path | None, figures: Path | None) -> None:
    from fedalign.comparison import load_comparison
    from fedalign.comparison.export import print_comparison, write_results
    from fedalign.comparison.page import build_page

    comparison = load_comparison(folder)
    if not path:
        write_results(comparison)
    # A sweep's curves are not among the plots that its folder always gets.
    if path or (figures and comparison.sweep):
        page, _ = build_page(comparison)
        if path:
            page.write(path)
        if figures:
            page.write_figures(figures)
    print_comparison(comparison)
