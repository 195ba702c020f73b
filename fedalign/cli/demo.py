"""`fedalign demo`."""

import textwrap
from pathlib import Path

from fedalign.cli.compare import SeedsOption
from fedalign.cli.options import OutOption, SetOption


def command(seeds: SeedsOption = 3, settings: SetOption = None, out: OutOption = None) -> None:
    """Show anchors that align independent starts, a barrier that a mask lowers, and skewed clients, on a sample."""
    from fedalign.cli.demo_page import run_demo

    findings, page = run_demo(out or Path("runs", "demo"), settings or [], seeds)
    for title, lines in findings.items():
        print(f"\n{title}", *(textwrap.indent(line, "  ") for line in lines), sep="\n")
    print(f"\nReport: {page}")
