"""`fedalign barrier`."""

from typing import Annotated

import typer

from fedalign.cli.options import (
    AlignOption,
    ConfigOption,
    ModelsArgument,
    OutOption,
    RepairOption,
    SetOption,
    check_several,
    config_from_options,
)

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and write files only if --out is given.")]


def command(
    models: ModelsArgument,
    config: ConfigOption,
    align: AlignOption = None,
    repair: RepairOption = False,
    settings: SetOption = None,
    out: OutOption = None,
    json: JsonOption = False,
) -> None:
    """Measure the barriers between models, before and after alignment."""
    check_several(models)
    loaded = config_from_options(config, settings, align)
    from fedalign.cli.merging.barrier import measure_barriers

    measure_barriers(models, loaded, repair=repair, out=out, print_json=json)
