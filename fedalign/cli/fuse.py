"""`fedalign fuse`."""

from pathlib import Path
from typing import Annotated

import typer

from fedalign.cli.merging_options import (
    AlignOption,
    ConfigOption,
    ModelOutOption,
    ModelsArgument,
    RepairOption,
    check_several,
    configured,
)
from fedalign.cli.options import SetOption
from fedalign.errors import InputError

WeightsOption = Annotated[
    list[str] | None,
    typer.Option("--weights", metavar="W,W...", help="A weight for each model, as in 3,1. Default: equal."),
]
SoupOption = Annotated[
    bool, typer.Option("--soup", help="Greedy soup: keep only the models that do not lower validation accuracy.")
]


def command(
    models: ModelsArgument,
    config: ConfigOption,
    out: ModelOutOption,
    align: AlignOption = None,
    repair: RepairOption = False,
    weights: WeightsOption = None,
    soup: SoupOption = False,
    settings: SetOption = None,
) -> None:
    """Align models and average them into one."""
    if weights and soup:
        raise InputError("--soup chooses the weights itself; give it or --weights, not both")
    numbers = None
    if weights:
        # In `--weights 3 1`, the parser takes the 1 for a model.
        strays = [model for model in models if _is_number(str(model)) and not model.exists()]
        models = [model for model in models if model not in strays] or models
        numbers = _numbers(weights, strays)
    check_several(models)
    loaded = configured(config, settings, align)
    from fedalign.commands.fuse import fuse_models

    fuse_models(models, loaded, out, repair=repair, weights=numbers, soup=soup)


def _numbers(weights: list[str], strays: list[Path]) -> list[float]:
    words = " ".join([*weights, *map(str, strays)]).strip("[]").replace(",", " ").split()
    if not all(map(_is_number, words)):
        raise InputError(f"--weights should be numbers, as in 0.7,0.3, not {' '.join(weights)!r}")
    return list(map(float, words))


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
