"""Run an experiment through fedalign's command line."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import REPOSITORY, contained, failure, peak_memory_until, start

# This form also starts the checkout of an earlier commit.
FEDALIGN = (sys.executable, "-c", "from fedalign.cli import main; main()")
# Training alone. The last round is always scored, so the test set is tiny.
_BASE = {
    "data.name": "cifar10",
    "data.test_size": 10,
    "partition.name": "iid",
    "strategy.name": "fedavg",
    "client.epochs": 1,
    "eval.every": 0,
    "barrier.every": 0,
    "engine.device": "cpu",
    "output.report": False,
}
OFFLINE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


@dataclass(frozen=True)
class Command:
    process: subprocess.Popen[bytes]
    out: Path
    log: Path

    @classmethod
    def start(cls, settings: dict[str, Any], folder: Path, source: Path = REPOSITORY) -> "Command":
        config, out, log = folder / "experiment.toml", folder / "run", folder / "output.log"
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in (_BASE | settings).items()]
        config.write_text("".join(lines), encoding="utf-8")
        command = [*FEDALIGN, "run", str(config), "--out", str(out)]
        return cls(start(command, log, OFFLINE, settings.get("engine.device", "cpu"), source), out, log)

    def finished(self) -> bool:
        if status := self.process.poll():
            raise failure(f"fedalign exited with status {status}", self.log)
        return status == 0

    def metrics(self) -> list[dict[str, Any]]:
        path = self.out / "metrics.jsonl"
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]


def measure(
    settings: dict[str, Any], folder: Path, *, core_share: float = 0.02, source: Path = REPOSITORY
) -> dict[str, Any]:
    """Run `settings` in `folder`, with the fedalign of the checkout `source`."""
    with contained():
        started_at = time.time()
        command = Command.start(settings, folder, source)
        peak = peak_memory_until(command.finished, command.log, core_share=core_share)
        wall = time.time() - started_at
    metrics, summary = command.metrics(), json.loads((command.out / "summary.json").read_bytes())
    return {
        "startup_seconds": summary["first_round_at"] - started_at,
        "round_seconds": [line["seconds"] for line in metrics],
        "wall_seconds": wall,
        "peak_bytes": peak,
        "replies": [line["clients"] for line in metrics],
        "hardware": summary["hardware"],
        "kernels": summary.get("kernels"),
        "model_file": str(command.out / "model.safetensors"),
    }


def help_seconds() -> float:
    before = time.perf_counter()
    subprocess.run([*FEDALIGN, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - before
