"""`fedalign star`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from fedalign.cli.options import ConfigOption, ModelOutOption, SetOption, config_from_options
from fedalign.errors import InputError

SourcesArgument = Annotated[
    list[Path], typer.Argument(metavar="SOURCE...", help="Run folders, safetensors files or .pt state dicts.")
]
HeldOutOption = Annotated[
    list[Path] | None,
    typer.Option("--held-out", metavar="MODEL", help="A model to judge the star by, not a source. May be repeated."),
]
OwnLossOption = Annotated[
    float, typer.Option("--own-loss", metavar="WEIGHT", help="Also train on this much of the star's own loss.")
]


def command(
    sources: SourcesArgument,
    config: ConfigOption,
    out: ModelOutOption,
    held_out: HeldOutOption = None,
    own_loss: OwnLossOption = 0.0,
    settings: SetOption = None,
) -> None:
    """Train a star model, with a low barrier to every source (Starlight).

    It trains for rounds × client.epochs epochs, with the config's client settings.
    """
    if not 0 <= own_loss < math.inf:
        raise InputError(f"--own-loss should be 0 or more, not {own_loss}")
    loaded = config_from_options(config, settings)
    from fedalign.cli.merging.star import make_star

    make_star(sources, held_out or [], loaded, out, own_loss=own_loss)
