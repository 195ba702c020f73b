"""Check a CUDA GPU within nine minutes: `fedalign doctor`, the CUDA tests, and the speed benchmark beside pfl.

benchmarks/gpu-check.md is written again after every step, so a run that is cut short keeps what it measured.
The benchmark reads CIFAR-10 from $FEDALIGN_DATA, or downloads it. The exit status is 1 if any step failed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks.processes import REPOSITORY, contained, cores
from benchmarks.results import progress
from benchmarks.speed_report import render
from fedalign.util.files import write_text

_SECONDS = 9 * 60
_STOP_SECONDS = 10
_INTRODUCTION = "# GPU check\n\n`make gpu-check` writes this page. [GPUs](../docs/gpu.md) says what the checks cover."
# Collecting the other folders would take longer than these tests do.
_TESTS = ("-m", "cuda", "tests/training", "tests/engines")
# pfl's five processes are its faster mode on a GPU; `make bench` also times one.
_TOOLS = ("fedalign", "fedalign-bfloat16", "pfl-per-core")


class Check:
    """Runs steps within one time limit, keeps their output in `logs`, and describes each in a section of `page`."""

    def __init__(self, page: Path, logs: Path, seconds: float) -> None:
        self._page, self._logs, self._deadline = page, logs, time.monotonic() + seconds - _STOP_SECONDS
        self._sections: dict[str, str] = {}
        self.passed = True

    def step(self, title: str, arguments: Sequence[str], describe: Callable[[str], str]) -> None:
        """Run Python with `arguments`. `describe` turns its output so far into the section."""
        progress(f"== {title}")
        log, began = self._logs / f"{title.lower().replace(' ', '-')}.log", time.monotonic()
        with contained(), log.open("wb") as output:
            process = subprocess.Popen([sys.executable, *arguments], cwd=REPOSITORY, stdout=output)
            while process.poll() is None and time.monotonic() < self._deadline:
                self._write(title, describe(log.read_text(encoding="utf-8")), "**Unfinished.**")
                time.sleep(1)
            status = process.poll()
        ending = {0: "This took", None: "**Out of time** after"}.get(status, "**Failed** after")
        self._write(title, describe(log.read_text(encoding="utf-8")), f"{ending} {time.monotonic() - began:.0f} s.")
        self.passed &= status == 0

    def _write(self, title: str, *paragraphs: str) -> None:
        self._sections[title] = "\n\n".join(filter(None, [f"## {title}", *map(str.strip, paragraphs)]))
        write_text(self._page, "\n\n".join([_INTRODUCTION, *self._sections.values()]) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--page", type=Path, default=REPOSITORY / "benchmarks" / "gpu-check.md", help="where to write")
    parser.add_argument("--logs", type=Path, default=Path("runs/gpu-check"), help="for each step's whole output")
    parser.add_argument("--toy", action="store_true", help="try the harness on a small workload, also without a GPU")
    options = parser.parse_args()
    if options.toy and options.page == parser.get_default("page"):
        parser.error("--toy needs --page, so that its figures stay out of the results")
    if not options.toy and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU here; `fedalign doctor` checks a CPU")
    options.logs.mkdir(parents=True, exist_ok=True)
    raw = options.logs.resolve() / "speed.json"
    raw.unlink(missing_ok=True)

    def test_lines(output: str) -> str:
        failed = [line for line in output.splitlines()[:-1] if line.startswith(("FAILED", "ERROR"))]
        return "\n".join(["```", f"$ pytest {' '.join(_TESTS)}", *failed, *output.splitlines()[-1:], "```"])

    def speed_table(output: str) -> str:
        return render(json.loads(raw.read_bytes())) if raw.exists() else ""

    check = Check(options.page, options.logs, _SECONDS)
    check.step("Doctor", ["-m", "fedalign.cli", "doctor"], str)
    tests = [*_TESTS, "-q", "--numprocesses", str(min(8, cores())), "--dist", "worksteal"]
    check.step("CUDA tests", ["-m", "pytest", *tests], test_lines)
    speed = ["--tools", *_TOOLS, "--one-start", *_TOOLS, "--tuned-peers", "--json", os.path.relpath(raw, REPOSITORY)]
    toy = ["--toy", "--workloads", "mlp", "--turns", "0"] if options.toy else []
    check.step("Speed", ["-m", "benchmarks.speed", *speed, *toy], speed_table)
    print(options.page.read_text(encoding="utf-8"))
    return 0 if check.passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
