"""Start a tool, follow the memory of all its processes, and end every one of them. Linux only."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parent.parent
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1
_TIME_LIMIT_SECONDS = 3_600


class ToolError(Exception):
    """A tool failed, or did not do the work that it was given."""


def cores() -> int:
    return len(os.sched_getaffinity(0))


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def start(
    command: Sequence[str],
    log: Path,
    variables: Mapping[str, str] | None = None,
    device: str = "cpu",
    folder: Path = REPOSITORY,
) -> subprocess.Popen[bytes]:
    """Run on the CPU or on one GPU, with this interpreter's programs first on PATH and none of the caller's tuning."""
    tuning = ("OMP_", "MKL_", "FLWR_", "RAY_", "PFL_", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device == "cuda" else ""
    environment |= {"CUDA_VISIBLE_DEVICES": card, **(variables or {})}
    with log.open("ab") as output:
        return subprocess.Popen(
            command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )


def failure(what: str, log: Path) -> ToolError:
    tail = log.read_text(errors="replace").splitlines()[-30:]
    return ToolError("\n".join([f"{what}; its output ended:", *tail]))


@contextmanager
def contained() -> Iterator[None]:
    """End all of this process's descendants on leaving, also after Ctrl-C or SIGTERM.

    `flwr run` detaches its SuperLink. As a subreaper, this process adopts such orphans, so they stay its descendants.
    """
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise SystemExit("the benchmarks need Linux, to follow detached processes and to read their memory")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        signal.signal(signal.SIGTERM, previous)


def tree_memory() -> int:
    """Bytes held by all descendants, as proportional set size (PSS): a shared page counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            total += process.memory_full_info().pss
    return total


def peak_memory_until(finished: Callable[[], bool], log: Path, *, core_share: float = 0.02) -> int:
    """Wait, sampling `tree_memory` as often as `core_share` of one core pays for."""
    peak, next_sample, deadline = 0, 0.0, time.monotonic() + _TIME_LIMIT_SECONDS
    while not finished():
        now = time.monotonic()
        if now > deadline:
            raise failure(f"no result after {_TIME_LIMIT_SECONDS} s", log)
        if now >= next_sample:
            # Reading PSS walks the page tables, so its cost grows with the memory that it finds.
            before = time.thread_time()
            peak = max(peak, tree_memory())
            next_sample = now + (time.thread_time() - before) / core_share
        time.sleep(_POLL_SECONDS)
    return max(peak, tree_memory())
