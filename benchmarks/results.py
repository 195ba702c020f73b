"""The machine's description, the raw results file and Markdown tables."""

import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.processes import cores


def new_results(module: str) -> dict[str, Any]:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = {"Python": platform.python_version()}
    for package in ("fedalign", "torch", "flwr", "ray", "pfl"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "command": shlex.join(["python", "-m", module, *sys.argv[1:]]),
        "processor": name[1] if name else platform.machine(),
        "cores": cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "load_before": os.getloadavg()[0],
        "versions": versions,
        "runs": [],
        "failures": [],
    }


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def record_failure(results: dict[str, Any], what: str, error: Exception) -> None:
    progress(f"{what} FAILED: {error}")
    results["failures"].append({"what": what, "error": str(error)})


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def heading(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    memory = results["memory_bytes"] / 1e9
    lines = [
        f"`{results['command']}` on {results['cores']} cores of {results['processor']} with {memory:.0f} GB "
        f"(load {results['load_before']:.1f} at the start); {versions}."
    ]
    lines += [f"**Failed, and left out: {failure['what']}.**" for failure in results["failures"]]
    return "\n\n".join(lines)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
