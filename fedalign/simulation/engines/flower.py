"""Run on Flower's simulation runtime, in a child process group that always ends with this process.

`run_simulation` needs no project folder and leaves no SuperLink, but it hangs after Ctrl-C; hence the child.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from fedalign import errors
from fedalign.runs.folder import mark_stopped
from fedalign.simulation.app import OnRound, asks_to_stop

_RESTARTS = 3
_LOG_TAIL = 2_000
_POLL_SECONDS = 0.1


def run_flower(request: dict[str, Any], nodes: int, workers: int, gpus: int, on_round: OnRound | None = None) -> None:
    """Run the ServerApp with the run config `request` on Flower's simulation runtime.

    Flower does not replace a Ray worker that dies, so then the runtime is restarted and the run resumes. `on_round`
    is called in this process, and may then see the rounds since the last checkpoint again.
    """
    for restart in range(_RESTARTS + 1):
        job = {"request": request | {"resume": request["resume"] or restart > 0}}
        try:
            return _run_child(job | {"nodes": nodes, "workers": workers, "gpus": gpus, "parent": os.getpid()}, on_round)
        except errors.WorkerLostError:
            if restart == _RESTARTS:
                raise
        except KeyboardInterrupt:
            mark_stopped(Path(request["out"]), "interrupted")
            raise


def quiet_environment(scratch: Path) -> dict[str, str]:
    """An environment in which Flower and Ray contact nothing but a cluster that the user names."""
    # Ray asks cloud metadata services about the host, whatever it is told, unless HOME holds this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    kept = {"XDG_CACHE_HOME": str(home / ".cache"), "PYTHONUSERBASE": str(home / ".local")}
    environment = kept | dict(os.environ) | {"HOME": str(scratch), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    # A cluster's head reports even that statistics are off, unless it has no URL to send that to.
    environment["RAY_USAGE_STATS_REPORT_URL"] = "off"
    if "RAY_ADDRESS" not in environment:
        # Keeps Ray on loopback. It would also forbid joining a cluster.
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(scratch)}
    return environment


def end_process_tree(pid: int) -> None:
    """Kill the process group that `pid` leads, and its descendants, since Ray's workers make groups of their own."""
    below = []
    with suppress(psutil.Error):
        below = psutil.Process(pid).children(recursive=True)
    for process in below:
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _answer_rounds(child: subprocess.Popen[bytes], pipe: Connection, on_round: OnRound) -> Exception | None:
    """Call `on_round` for each line that `child` sends, until it ends. Returns the error that `on_round` raised."""
    failure = None
    with suppress(EOFError, ConnectionError):
        while child.poll() is None:
            if pipe.poll(_POLL_SECONDS):
                line = pipe.recv()
                try:
                    answer: object = asks_to_stop(on_round(line))
                except Exception as error:
                    failure, answer = error, {"kind": type(error).__name__, "message": errors.explain(error)}
                pipe.send(answer)
    return failure


def _run_child(job: dict[str, Any], on_round: OnRound | None) -> None:
    # Ray's socket paths must be short, which a deep TMPDIR would break.
    base = None if len(tempfile.gettempdir()) < 24 else "/tmp"
    ours, theirs = Pipe()
    with tempfile.TemporaryDirectory(prefix="fa", dir=base, ignore_cleanup_errors=True) as name, ours, theirs:
        scratch, shared = Path(name), [theirs.fileno()] if on_round else []
        (scratch / "job.json").write_text(json.dumps(job | {"pipe": theirs.fileno() if on_round else None}))
        command = [sys.executable, "-m", "fedalign.simulation.engines.flower_child", name]
        child = subprocess.Popen(
            command, env=quiet_environment(scratch), stdin=subprocess.DEVNULL, start_new_session=True, pass_fds=shared
        )
        try:
            failure = _answer_rounds(child, ours, on_round) if on_round else None
            child.wait()
        finally:
            end_process_tree(child.pid)
            child.wait()
        if failure:
            raise failure
        if not (scratch / "outcome.json").exists():
            log = (scratch / "log").read_text(errors="replace") if (scratch / "log").exists() else ""
            message = f"Flower's runtime ended with status {child.returncode}. {log[-_LOG_TAIL:]}".strip()
            mark_stopped(Path(job["request"]["out"]), "failed", message)
            raise errors.RunError(message)
        if outcome := json.loads((scratch / "outcome.json").read_text()):
            mark_stopped(Path(job["request"]["out"]), "failed", outcome["message"])
            raise getattr(errors, outcome["kind"], errors.RunError)(outcome["message"])
