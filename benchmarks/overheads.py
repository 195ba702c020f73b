"""What masks and activation counting add to a FedAvg round.

A machine's speed drifts by several percent from one minute to the next, which is as much as is to be measured. So all
variants start as ordinary `fedalign run` commands and then take turns: one trains a round while the others are
suspended. Each round is divided by FedAvg's round of the same turn, which had the same clients and batches.
"""

import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.command import Command
from benchmarks.fixture import Fixture
from benchmarks.processes import contained, cores, failure
from benchmarks.tools import check_every_round, fedalign_settings
from benchmarks.workloads import Workload

VARIANTS: dict[str, dict[str, Any]] = {
    "FedAvg": {},
    "FedPFN": {"strategy.name": "fedpfn"},
    "FedPNU": {"strategy.name": "fedpnu"},
    "FedAvg with ReDo": {"reset.name": "redo", "reset.redo.every": 1},
}
_POLL_SECONDS = 0.005


def measure_overheads(workload: Workload, fixture: Fixture, folder: Path, turns: int) -> dict[str, Any]:
    names = list(VARIANTS)
    if workload.name == "cross-silo":
        # Short rounds allow many turns. Costs that come once a round weigh more in them, never less.
        workload = replace(workload, per_round=min(cores(), workload.per_round))
    else:
        names.remove("FedAvg with ReDo")
    # Checkpoints follow the wall clock, which runs on while a variant is suspended.
    settings = fedalign_settings(workload, fixture) | {"rounds": 1 + turns, "output.checkpoint_seconds": 1e9}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with contained():
        runs = {}
        for name in names:
            (folder / name).mkdir()
            runs[name] = _SuspendedRun(Command.start(settings | VARIANTS[name], folder / name))
        for turn in range(turns):
            shift = turn % len(names)
            for name in names[shift:] + names[:shift]:
                seconds[name].append(runs[name].time_round())
        for run in runs.values():
            run.finish()
    for run in runs.values():
        check_every_round("replies", [line["clients"] for line in run.command.metrics()[1:]], workload.per_round, turns)
        fixture.check_trained(workload.model, run.command.out / "model.safetensors")
    return {"per_round": workload.per_round, "round_seconds": seconds}


class _SuspendedRun:
    """A run that is past its first round, and goes on only when asked."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self._rounds = 0
        self._await_round()
        root = psutil.Process(command.process.pid)
        self._processes = [root, *root.children(recursive=True)]
        self._send(signal.SIGSTOP)

    def time_round(self) -> float:
        before = time.perf_counter()
        self._send(signal.SIGCONT)
        self._await_round()
        self._send(signal.SIGSTOP)
        return time.perf_counter() - before

    def finish(self) -> None:
        self._send(signal.SIGCONT)
        while not self.command.finished():
            time.sleep(_POLL_SECONDS)

    def _await_round(self) -> None:
        self._rounds += 1
        metrics = self.command.out / "metrics.jsonl"
        while not metrics.exists() or metrics.read_bytes().count(b"\n") < self._rounds:
            if self.command.finished():
                raise failure(f"fedalign ended before its turn for round {self._rounds}", self.command.log)
            time.sleep(_POLL_SECONDS)

    def _send(self, number: signal.Signals) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
