"""`fedalign fuse`."""

from pathlib import Path
from typing import Annotated

import typer

from fedalign.cli.options import (
    AlignOption,
    ConfigOption,
    ModelOutOption,
    ModelsArgument,
    RepairOption,
    SetOption,
    check_several,
    config_from_options,
)
from fedalign.errors import InputError

WeightsOption = Annotated[
    list[str] | None,
    typer.Option("--weights", metavar="W,W...", help="A weight for each model, as in 3,1. Default: equal."),
]
SoupOption = Annotated[
    bool, typer.Option("--soup", help="Greedy soup: keep only the models that do not lower validation accuracy.")
]
MethodOption = Annotated[
    str,
    typer.Option(
        "--method",
        metavar="METHOD",
        help="mean, task-arithmetic, ties, dare, dare-ties, regmean, or your own as package.module:function.",
    ),
]
BaseOption = Annotated[
    Path | None,
    typer.Option(
        "--base",
        metavar="MODEL",
        help="What the models were trained from. Default: the weights that --config starts from.",
    ),
]
ScaleOption = Annotated[
    str | None,
    typer.Option(
        "--scale",
        metavar="S,S...",
        help="Multiplies the merged delta. Several, or none, are searched on validation data.",
    ),
]
DensityOption = Annotated[
    str | None,
    typer.Option("--density", metavar="D,D...", help="For ties and dare: the share of each delta that is kept."),
]
RidgeOption = Annotated[
    str | None, typer.Option("--ridge", metavar="R,R...", help="For regmean: the pull towards the mean.")
]
DataOption = Annotated[
    list[str] | None,
    typer.Option("--data", metavar="CONFIG", help="Names a model's own data. Give it once for each model, in order."),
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
    method: MethodOption = "mean",
    base: BaseOption = None,
    scale: ScaleOption = None,
    density: DensityOption = None,
    ridge: RidgeOption = None,
    data: DataOption = None,
) -> None:
    """Align models and merge them into one."""
    if weights and soup:
        raise InputError("--soup chooses the weights itself; give it or --weights, not both")
    numbers = None
    if weights:
        # In `--weights 3 1`, the parser takes the 1 for a model.
        strays = [model for model in models if _is_number(str(model)) and not model.exists()]
        models = [model for model in models if model not in strays] or models
        numbers = _numbers("weights", " ".join([*weights, *map(str, strays)]))
    check_several(models)
    if data and len(data) != len(models):
        raise InputError(f"{len(models)} models need --data {len(models)} times, once for each, not {len(data)}")
    options = {"scale": scale, "density": density, "ridge": ridge}
    grids = {name: _numbers(name, text) for name, text in options.items() if text is not None}
    loaded, own_data = (
        config_from_options(config, settings, align),
        [(name, config_from_options(name, None)) for name in data or ()],
    )
    from fedalign.cli.merging.fuse import fuse_models

    fuse_models(
        models,
        loaded,
        out,
        repair=repair,
        weights=numbers,
        soup=soup,
        method=method,
        base=base,
        grids=grids,
        own_data=own_data,
    )


def _numbers(option: str, text: str) -> list[float]:
    words = text.strip("[]").replace(",", " ").split()
    if not words or not all(map(_is_number, words)):
        raise InputError(f"--{option} should be numbers, as in 0.7,0.3, not {text!r}")
    return list(map(float, words))


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
