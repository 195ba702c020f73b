"""Give one workload to one tool, from a cold start, and measure it."""

import json
import site
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.fixture import Fixture
from benchmarks.peers.stock.task import Job
from benchmarks.processes import REPOSITORY, ToolError, contained, cores, failure, free_ports, peak_memory_until, start
from benchmarks.workloads import OPTIMIZER, Workload

Processes = list[subprocess.Popen[bytes]]


def measure(tool: str, workload: Workload, fixture: Fixture, folder: Path) -> dict[str, Any]:
    """`round_seconds` in the result begins with the first round, which is never reported."""
    if tool.startswith("fedalign"):
        precision = {"engine.precision": tool.partition("-")[2] or "float32"}
        settings = fedalign_settings(workload, fixture) | precision
        kept = settings["rounds"]
        # The last round is always scored, and on a GPU loading the kernels for that takes longer than a round.
        result = command.measure(settings | {"rounds": kept + (workload.device == "cuda")}, folder)
        result |= {key: result[key][:kept] for key in ("round_seconds", "replies")}
        check_every_round("replies", result["replies"][1:], workload.per_round, workload.timed_rounds)
    else:
        result = _measure_peer(_PEERS[tool], workload, fixture, folder)
        check_every_round("examples", result["examples"][1:], workload.examples_per_round, workload.timed_rounds)
    scores = fixture.check_trained(workload.model, Path(result.pop("model_file")))
    return result | scores


def fedalign_settings(workload: Workload, fixture: Fixture) -> dict[str, Any]:
    return {
        "rounds": 1 + workload.timed_rounds,
        "data.root": fixture.root,
        "data.train_size": workload.examples,
        "partition.clients": workload.clients,
        "model.name": workload.model,
        "model.init": str(fixture.initial_file(workload.model)),
        "strategy.fraction": workload.per_round / workload.clients,
        "client.batch_size": workload.batch_size,
        "engine.device": workload.device,
    } | {f"client.{key}": value for key, value in OPTIMIZER.items()}


def check_every_round(what: str, counts: list[int], expected: int, rounds: int) -> None:
    if counts != [expected] * rounds:
        raise ToolError(f"expected {rounds} timed rounds of {expected} {what}, and got {counts}")


def _measure_peer(
    launch: Callable[[Workload, Path, Path], Processes], workload: Workload, fixture: Fixture, folder: Path
) -> dict[str, Any]:
    job_file, result_file, log = folder / "job.json", folder / "result.json", folder / "output.log"
    job = Job(
        workload.model,
        workload.clients,
        workload.per_round,
        workload.batch_size,
        workload.timed_rounds,
        **OPTIMIZER,
        device=workload.device,
        tuned=fixture.tuned_peers,
        data_file=str(fixture.data_file),
        initial_file=str(fixture.initial_file(workload.model)),
        model_file=str(folder / "model.pt"),
        result_file=str(result_file),
    )
    job_file.write_text(json.dumps(asdict(job)))

    def finished() -> bool:
        # `flwr run` exits with 0 after a failed run too, so only the result counts as success.
        statuses = [process.poll() for process in processes]
        if result_file.exists():
            return True
        if any(statuses) or None not in statuses:
            raise failure("it ended without a result", log)
        return False

    with contained():
        started_at = time.time()
        processes = launch(workload, job_file, log)
        peak = peak_memory_until(finished, log)
        wall = time.time() - started_at
    result = json.loads(result_file.read_bytes())
    return {
        "startup_seconds": result["first_round_at"] - started_at,
        "round_seconds": result["seconds"],
        "wall_seconds": wall,
        "peak_bytes": peak,
        "examples": result["examples"],
        "model_file": job.model_file,
    }


def _launch_flower(workload: Workload, job_file: Path, log: Path) -> Processes:
    home = job_file.parent
    # Without this file Ray asks cloud metadata addresses about the host, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "config.toml").write_text('[superlink]\ndefault = "local"\n\n[superlink.local]\naddress = ":local:"\n')
    http_port, control_port = free_ports(2)
    variables = command.OFFLINE | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "FLWR_HOME": str(home),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(http_port),
        "FLWR_LOCAL_CONTROL_API_PORT": str(control_port),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
        "no_proxy": "127.0.0.1,localhost",
    }
    federation = f"num-supernodes={workload.clients} client-resources-num-cpus=1 init-args-num-cpus={cores()}"
    options = ["--stream", "--run-config", f"job='{job_file}'", "--federation-config", federation]
    return [start(["flwr", "run", str(REPOSITORY / "benchmarks" / "peers"), *options], log, variables)]


def _launch_pfl(workload: Workload, job_file: Path, log: Path, *, per_core: bool) -> Processes:
    program = [sys.executable, "-m", "benchmarks.peers.stock.pfl_main", str(job_file)]
    # pfl cannot run with a process that has no client.
    count = min(workload.pfl_processes, workload.per_round) if per_core else 1
    variables = {"OMP_NUM_THREADS": str(max(1, cores() // count))}
    if count == 1:
        return [start(program, log, variables, workload.device)]
    addresses = ",".join(f"127.0.0.1:{port}" for port in free_ports(count))
    variables |= {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
    return [start(program, log, variables | {"PFL_WORKER_RANK": str(rank)}, workload.device) for rank in range(count)]


_PEERS = {
    "flower": _launch_flower,
    "pfl-single": partial(_launch_pfl, per_core=False),
    "pfl-per-core": partial(_launch_pfl, per_core=True),
}
