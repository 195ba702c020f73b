"""The options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedalign.errors import InputError

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A TOML file, or the name of a ready experiment.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in client.lr=0.01. May be repeated."),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The folder to write. Default: one under runs/.")
]
if TYPE_CHECKING:
    from fedalign.config import Config

ModelsArgument = Annotated[
    list[Path], typer.Argument(metavar="A B...", help="Run folders, safetensors files or .pt state dicts.")
]
ConfigOption = Annotated[
    str,
    typer.Option(
        "--config", metavar="CONFIG", help="Names the model and data: a TOML file, a ready experiment or a run folder."
    ),
]
AlignOption = Annotated[
    str | None,
    typer.Option(
        "--align",
        metavar="METHOD",
        help="none, weight, activation, ste, anneal, rotation or learned. Default: barrier.align, so none.",
    ),
]
RepairOption = Annotated[
    bool, typer.Option("--repair", help="Give merged units their parents' mean and deviation (REPAIR).")
]
ModelOutOption = Annotated[
    Path, typer.Option("--out", metavar="FILE", help="The new model: safetensors, or a state dict if it ends in .pt.")
]


def check_several(models: Sequence[Path]) -> None:
    if len(models) < 2:
        raise InputError(f"at least two models are needed, and only {models[0]} was given")


def config_from_options(source: str, settings: Sequence[str] | None, align: str | None = None) -> "Config":
    """Load the config that `--config`, `--set` and `--align` give."""
    from fedalign.config.base import OneOf
    from fedalign.config.schema import ALIGNMENTS
    from fedalign.runs.moved import load_moved

    try:
        chosen = [] if align is None else [f"barrier.align={OneOf(ALIGNMENTS).match(align)}"]
    except ValueError as error:
        raise InputError(f"--align {align}: {error}") from None
    return load_moved(source, [*(settings or []), *chosen])
