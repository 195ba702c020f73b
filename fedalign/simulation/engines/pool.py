"""The one pool of worker processes, for a run's clients and for a comparison's cells."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from queue import LifoQueue
from typing import Any, TypeVar

import torch

from fedalign.simulation.engines.process import WorkerProcess

Result = TypeVar("Result")


class Pool:
    """`count` single-threaded workers, which start at the first job. With `gpus`, each sees one GPU, in turn.

    With `fork` they inherit what this process has loaded by then; `fork_again` is as for `WorkerProcess`.
    """

    def __init__(self, count: int, *, fork: bool, gpus: bool = False, fork_again: bool = False) -> None:
        self._count, self._gpus = count, gpus
        self._new_worker = partial(WorkerProcess, fork=fork, fork_again=fork_again)
        self._workers: list[WorkerProcess] = []
        # Last in, first out, so that the warmest worker is used.
        self._idle: LifoQueue[WorkerProcess] = LifoQueue()
        self._threads = ThreadPoolExecutor(max(1, count))
        self._running: set[Future[Any]] = set()

    def submit(self, job: Callable[[WorkerProcess], Result]) -> Future[Result]:
        """Call `job` with the next idle worker, in a thread of this process."""
        # All fork before the first thread starts.
        while len(self._workers) < self._count:
            self._workers.append(self._new_worker(environment=self._environment(len(self._workers))))
            self._idle.put(self._workers[-1])
        future = self._threads.submit(self._with_worker, job)
        self._running = {one for one in self._running if not one.done()} | {future}
        return future

    def close(self, grace: float = 0) -> None:
        """End the workers, after giving them `grace` seconds to act on SIGTERM. Ctrl-C cuts that short."""
        try:
            if grace:
                for worker in self._workers:
                    worker.stop(signal.SIGTERM)
                wait(self._running, grace)
        finally:
            for worker in self._workers:
                worker.stop()
            self._threads.shutdown(cancel_futures=True)
            for worker in self._workers:
                worker.close()

    def _with_worker(self, job: Callable[[WorkerProcess], Result]) -> Result:
        worker = self._idle.get()
        try:
            return job(worker)
        finally:
            self._idle.put(worker)

    def _environment(self, index: int) -> dict[str, str]:
        environment = {"OMP_NUM_THREADS": "1"}
        if self._gpus:
            count = torch.cuda.device_count()
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
            environment["CUDA_VISIBLE_DEVICES"] = visible[index % count]
        return environment
