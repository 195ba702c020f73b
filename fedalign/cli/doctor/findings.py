"""The machine and its checks, as Markdown to paste into a bug report."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch

from fedalign import __version__
from fedalign.cli.doctor.checks import Check
from fedalign.report.text import MISSING, decimal
from fedalign.training import hardware


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware, and the versions of everything that can change a result."""
    versions: dict[str, Any] = {"fedalign": __version__, "Python": platform.python_version()}
    versions |= {"PyTorch": str(torch.__version__), "Flower": version("flwr"), "NumPy": version("numpy")}
    if device.type == "cuda":
        versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    return hardware.describe(device) | {"versions": versions}


def as_markdown(machine: dict[str, Any], checks: Sequence[Check]) -> str:
    """A table of `checks`, then each fallback and problem, then a verdict."""
    gpus = ", ".join(machine["gpus"]) or "No CUDA GPU in use"
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    lines = [f"{gpus}; {machine['cores']} cores of {machine['cpu']}; {machine['system']}.", f"{versions}.", ""]
    lines += ["| Model | Trained | Lanes | Examples a second | Test loss | Model's digest | Check |", "|---" * 7 + "|"]
    for check in checks:
        speed = MISSING if check.examples_per_second is None else f"{check.examples_per_second:,}"
        cells = check.model, check.mode, check.lanes or MISSING, speed, decimal(check.loss), check.digest or MISSING
        lines.append(f"| {' | '.join(map(str, cells))} | {'**failed**' if check.problem else 'ok'} |")
    notes = [f"- {one.model}, {one.mode}: its steps ran eagerly: {one.fallback}" for one in checks if one.fallback]
    notes += [f"- {one.model}, {one.mode}: {one.problem}" for one in checks if one.problem]
    failed = sum(bool(check.problem) for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed." if failed else f"All {len(checks)} checks passed."
    return "\n".join([*lines, *([""] if notes else []), *notes, "", verdict])
