"""`fedalign run`."""

import shlex
import sys
from typing import Annotated

import typer

from fedalign.cli.options import ConfigArgument, OutOption, SetOption
from fedalign.errors import DivergedError, RunError


def command(
    config: ConfigArgument,
    settings: SetOption = None,
    out: OutOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on from the folder's last checkpoint.")] = False,
    allow_changed_code: Annotated[
        bool,
        typer.Option("--allow-changed-code", help="Resume even though your code or the first weights have changed."),
    ] = False,
) -> None:
    """Run one experiment, and write its metrics, model and report."""
    from fedalign.report.findings import closing_lines
    from fedalign.runs.record import REPORT_FILE
    from fedalign.runs.resuming import place_run

    settings = settings or []
    loaded, folder = place_run(config, settings, out, resume=resume)
    changes = [word for setting in settings for word in ("--set", setting)]
    resume_command = shlex.join(["fedalign", "run", config, *changes, "--out", str(folder), "--resume"])
    try:
        from fedalign.simulation.launch import run

        result = run(config, settings, out=folder, resume=resume, progress=True, allow_changed_code=allow_changed_code)
    except KeyboardInterrupt:
        print(f"\nStopped. To carry on:\n  {resume_command}", file=sys.stderr)
        raise
    except DivergedError:
        raise
    except RunError as error:
        raise RunError(f"{error}\nOnce that is mended, carry on with:\n  {resume_command}") from error
    print("\n".join(closing_lines(result)))
    print(f"Report: {result.path / REPORT_FILE}" if loaded.output.report else f"Run folder: {result.path}")
