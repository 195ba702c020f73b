"""`fedalign export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedalign.cli.options import SetOption

_RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run's folder, or a model that fuse or star wrote.")
]
_OutOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
_MergeOption = Annotated[bool, typer.Option("--merge", help="Add LoRA adapters into the weights, for a whole model.")]


def command(run: _RunArgument, out: _OutOption, merge: _MergeOption = False, settings: SetOption = None) -> None:
    """Write a run's model for transformers, timm, peft or plain PyTorch."""
    from fedalign.runs.exporting import check_free, export
    from fedalign.runs.trained import Trained

    check_free(out := out.expanduser())
    trained = Trained(run, settings or ())
    table = trained.description.table
    print(f"{out} holds {export(trained, out, merge=merge)}.")
    if table and table.features:
        print("Its inputs are the features in model.json, each less its mean and over its std.")
    if table and table.target not in (None, (0, 1)):
        print("For the label's units, multiply its output by {1!r} and add {0!r}.".format(*table.target or ()))
