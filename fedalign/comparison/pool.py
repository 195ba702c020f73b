"""Long-lived single-threaded processes that each train one cell at a time."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

from fedalign.config import Config
from fedalign.engines.lifetime import end_with_parent
from fedalign.errors import DivergedError, InputError, RunError

_STOP_SECONDS = 20


@dataclass(frozen=True)
class Job:
    name: str
    config: Config
    path: Path
    cores: int


@dataclass(frozen=True)
class Ending:
    """`error` is None for a cell that completed or diverged; `crashed` means that its process died."""

    job: Job
    error: str | None
    crashed: bool = False


@dataclass
class _Worker:
    process: BaseProcess
    connection: Connection
    job: Job | None = None


class Pool:
    """Starts a process whenever a job finds none idle. The caller decides how many jobs run at once."""

    def __init__(self, *, fork: bool) -> None:
        self._context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._workers: list[_Worker] = []

    def running(self) -> list[Job]:
        return [worker.job for worker in self._workers if worker.job]

    def start(self, job: Job) -> None:
        worker = next((worker for worker in self._workers if worker.job is None), None) or self._new_worker()
        worker.job = job
        # If it has died, `wait` finds out.
        with suppress(OSError):
            worker.connection.send(job)

    def wait(self, seconds: float) -> list[Ending]:
        wait([worker.connection for worker in self._workers if worker.job], seconds)
        endings = []
        for worker in list(self._workers):
            if worker.job is None:
                continue
            try:
                if worker.connection.poll():
                    endings.append(Ending(worker.job, worker.connection.recv()))
                    worker.job = None
                elif not worker.process.is_alive():
                    raise EOFError
            except (EOFError, OSError):
                assert worker.job is not None
                worker.process.kill()
                worker.process.join()
                self._workers.remove(worker)
                error = f"its process died with status {worker.process.exitcode}; it may have run out of memory"
                endings.append(Ending(worker.job, error, crashed=True))
        return endings

    def close(self) -> None:
        """Give running cells the time to save their state. A second Ctrl-C cuts that short."""
        try:
            for worker in self._workers:
                worker.process.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            for worker in self._workers:
                worker.process.join(max(0, deadline - time.monotonic()))
        finally:
            for worker in self._workers:
                worker.process.kill()
                worker.process.join()
                worker.connection.close()

    def _new_worker(self) -> _Worker:
        ours, theirs = self._context.Pipe()
        # Not a daemon, since a cell may start workers of its own.
        process = self._context.Process(target=_serve, args=(theirs, os.getpid()), name="fedalign-cell")
        process.start()
        self._workers.append(_Worker(process, ours))
        theirs.close()
        return self._workers[-1]


def _serve(connection: Connection, parent: int) -> None:
    # A terminal sends Ctrl-C to every process; the parent alone acts on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        signal.signal(signal.SIGTERM, _interrupt_once)
        end_with_parent(parent)
        import torch

        torch.set_num_threads(1)
        while True:
            connection.send(_train(connection.recv()))


def _train(job: Job) -> str | None:
    from fedalign.engines.launch import run

    try:
        run(job.config, out=job.path, resume=True)
    except DivergedError:
        return None
    except (InputError, RunError, OSError) as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _interrupt_once(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt
