"""`fedalign compare`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedalign.cli.options import OutOption, SetOption
from fedalign.errors import RunError

SeedsOption = Annotated[int, typer.Option(metavar="N", help="Run each arm on N seeds, counting from the config's.")]


def command(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A TOML file, a ready experiment's name, or a comparison's folder to carry on."
        ),
    ],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Run each of these values. Repeat it for a grid.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY[=A,B]",
            help="Find each arm's best value on validation data, from the config's or from these. May be repeated.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", help="Run each arm on N seeds, counting from the config's. Default: 3.")
    ] = None,
    tune_seeds: Annotated[
        int | None, typer.Option(metavar="N", help="Tune on N seeds, none of them reported. Default: 1.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="The arm that others are compared with. Default: the first.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE", help="Count the rounds, and with a clock the time, to this score. Default: the baseline's."
        ),
    ] = None,
    settings: SetOption = None,
    out: OutOption = None,
    tune_rounds: Annotated[
        int | None, typer.Option(metavar="N", help="Tune on runs of N rounds. Default: the full length.")
    ] = None,
    tune_steps: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Take at most N steps past the given values. Default: 8, and 3 for a whole number."
        ),
    ] = None,
) -> None:
    """Compare arms over seeds, with tuning, and 95% intervals that are corrected for their number.

    The arms are the config's [[arm]] tables, or the values of --vary. Give its folder to resume or to add seeds.
    With RAY_ADDRESS set, the runs spread over that Ray cluster, whose nodes must share --out.
    """
    grids = {"vary": vary or [], "tune": tune or []}
    options = {"seeds": seeds, "tune_seeds": tune_seeds, "baseline": baseline, "target": target}
    compare_and_print(config, settings or [], out, tune_rounds=tune_rounds, tune_steps=tune_steps, **grids, **options)


def compare_and_print(config: str | Path, settings: list[str], out: Path | None, **options: Any) -> None:
    try:
        from fedalign.comparison import compare
        from fedalign.comparison.export import print_comparison
        from fedalign.report.text import counted
        from fedalign.runs.record import REPORT_FILE

        comparison = compare(config, settings, out=out, progress=True, **options)
    except KeyboardInterrupt:
        print(f"\nStopped. To resume: {shlex.join(['fedalign', *sys.argv[1:]])}", file=sys.stderr)
        raise
    print_comparison(comparison)
    print(f"Report: {comparison.path / REPORT_FILE}")
    if failures := comparison.plan.failures:
        raise RunError(f"{counted(len(failures), 'run')} failed; the same command tries again")
