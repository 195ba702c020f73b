"""`fedalign doctor`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer


def command(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not Markdown.")] = False) -> None:
    """Check that this machine gives right and repeatable results, and show its speed. It needs no data."""
    from fedalign.cli.doctor.checks import as_markdown, describe_machine, run_checks
    from fedalign.training.hardware import gpu_fault, resolve_device

    device, checks = resolve_device("cpu" if gpu_fault() else "auto"), []
    for check in run_checks(device.type):
        print(f"{check.model}, {check.mode}: {'failed' if check.problem else 'ok'}", file=sys.stderr)
        checks.append(check)
    machine, passed = describe_machine(device), not any(check.problem for check in checks)
    if as_json:
        print(json.dumps(machine | {"checks": list(map(asdict, checks)), "passed": passed}, indent=2))
    else:
        print(as_markdown(machine, checks))
    raise typer.Exit(0 if passed else 1)
