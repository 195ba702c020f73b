"""`fedalign predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedalign.cli.options import SetOption

_RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
_InputArgument = Annotated[
    Path,
    typer.Argument(metavar="INPUT", help="An image or a folder of them, a table, a text on each line, or an array."),
]
_OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="FILE.csv", help="The file to write. Default: standard output.")
]
_AllOption = Annotated[bool, typer.Option("--probabilities", help="Add a column for each class's probability.")]


def command(
    run: _RunArgument,
    inputs: _InputArgument,
    out: _OutOption = None,
    probabilities: _AllOption = False,
    settings: SetOption = None,
) -> None:
    """Label new images, texts or rows with a run's model."""
    from fedalign.cli.merging.outputs import check_new, creating
    from fedalign.cli.predictions import predicted_rows
    from fedalign.comparison.formats import comma_separated

    if out:
        check_new(out := out.expanduser())
    rows = predicted_rows(run, inputs, settings or (), every_class=probabilities)
    if out is None:
        sys.stdout.write(comma_separated(rows))
        return
    with creating(out) as scratch:
        scratch.write_text(comma_separated(rows), encoding="utf-8")
    print(f"{out} holds {len(rows):,} prediction(s).")
