"""Worker processes, and the pool of them that runs a run's clients or a comparison's cells."""

import fcntl
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from queue import LifoQueue
from typing import Any, TypeVar

import torch
from flwr.app import ArrayRecord, Error, Message, Metadata
from flwr.common.constant import ErrorCode

from fedalign.clients.messages import array_records
from fedalign.errors import RunError, WorkerLostError
from fedalign.simulation.engines.worker import answer_parts, serve
from fedalign.util.objects import worker_environment

Result = TypeVar("Result")

_ATTEMPTS = 3
_PIPE_BYTES = 1 << 20
# poll() takes its milliseconds in 32 bits.
_LONGEST_WAIT = 2_000_000
_SERVE = (
    "import sys; from fedalign.simulation.engines.worker import serve; "
    "tasks, replies, parent = map(int, sys.argv[1:]); serve(open(tasks, 'rb'), open(replies, 'wb'), parent)"
)
_starting: dict[int, threading.Lock] = {}


class WorkerProcess:
    """A process that makes calls for this one.

    Args:
        fork: Skip seconds of imports, and share their memory. A GPU worker must start afresh instead.
        environment: Variables for a worker that starts afresh.
        fork_again: Fork a replacement too, which is safe only if this process computes nothing meanwhile.
    """

    def __init__(self, *, fork: bool, environment: dict[str, str], fork_again: bool = False) -> None:
        self._environment, self._fork_again = environment, fork and fork_again
        self._guard, self._stopped = threading.Lock(), False
        self._pid: int | None = None
        self._ready: bool = False
        self.exit_status: int | None = None
        self._start(fork=fork)

    def call(
        self, function: Callable[[Any], Any], argument: Callable[[], Any], timeout: float | None, attempts: int
    ) -> Any:
        """`function(argument())` in the worker. A worker that dies is replaced, for up to `attempts` calls.

        Raises:
            TimeoutError: There was no result within `timeout` seconds, and the worker was ended.
            WorkerLostError: It died every time.
        """
        for _ in range(attempts):
            try:
                with self._guard:
                    if self._stopped:
                        raise RunError("the workers have stopped")
                    if self._pid is None:
                        self._start(fork=self._fork_again)
                if not self._ready:
                    self._ready = bool(pickle.load(self._replies))
                pickle.dump((function, argument()), self._tasks, protocol=5)
                self._tasks.flush()
                if wait([self._replies.fileno()], timeout):
                    return pickle.load(self._replies)
            except (EOFError, OSError, pickle.UnpicklingError):
                self.discard()
            else:
                self.discard()
                raise TimeoutError
        raise WorkerLostError(
            f"a worker died {attempts} times on one task, perhaps out of memory; try fewer engine.workers"
        )

    def ask_all(self, batch: Sequence[Message], timeout: float | None) -> list[Message]:
        """The ClientApp's replies to a `batch` of messages, or error replies after `timeout` seconds for each."""
        try:
            return self.call(
                answer_parts,
                lambda: list(map(self._parts, batch)),
                timeout and min(timeout * len(batch), _LONGEST_WAIT),
                _ATTEMPTS,
            )
        except TimeoutError:
            late = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, f"no reply within strategy.timeout, {timeout:g} s")
            return [Message(late, reply_to=message) for message in batch]

    def stop(self, signal_number: int = signal.SIGKILL) -> None:
        """End the process for good, from any thread. That also frees a thread that waits in `call`."""
        with self._guard:
            self._stopped = True
            if signal_number == signal.SIGKILL:
                self._kill()
            elif self._pid is not None:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal_number)

    def discard(self) -> None:
        """End the process. The next call starts another."""
        with self._guard:
            self._kill()
        self.close()

    def close(self) -> None:
        for pipe in (self._tasks, self._replies):
            with suppress(OSError):
                pipe.close()

    def _parts(self, message: Message) -> tuple[Metadata, dict[str, Any]]:
        """`message` as it is sent, with None for each record that the worker already holds, such as the model."""
        records = {key: None if self._sent.get(key) is record else record for key, record in message.content.items()}
        self._sent |= array_records(message.content)
        return message.metadata, records

    def _start(self, *, fork: bool) -> None:
        # A worker that inherited another's end of a pipe would hide the other's death.
        with _starting.setdefault(os.getpid(), threading.Lock()):
            self._start_under_lock(fork=fork)

    def _start_under_lock(self, *, fork: bool) -> None:
        objects = {} if fork else worker_environment()
        (task_read, task_write), (reply_read, reply_write) = _pipe(), _pipe()
        parent = os.getpid()
        self._child: subprocess.Popen[bytes] | None = None
        self.started_afresh = not fork
        if fork:
            self._pid = _fork(task_read, reply_write, parent)
        else:
            command = [sys.executable, "-c", _SERVE, str(task_read), str(reply_write), str(parent)]
            environment = os.environ | self._environment | objects | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._child = subprocess.Popen(
                command, env=environment, pass_fds=(task_read, reply_write), start_new_session=True
            )
            self._pid = self._child.pid
        os.close(task_read)
        os.close(reply_write)
        self._tasks, self._replies = os.fdopen(task_write, "wb"), os.fdopen(reply_read, "rb")
        self._sent: dict[str, ArrayRecord] = {}
        self._ready = False

    def _kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self.exit_status = self._child.wait()
        elif self._pid is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                self.exit_status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._pid = None


class Pool:
    """`count` single-threaded workers, which start at the first job. With `gpus`, each sees one GPU, in turn.

    With `fork`, workers inherit what this process has loaded by then; `fork_again` is as for `WorkerProcess`.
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
                futures.wait(self._running, grace)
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


def _pipe() -> tuple[int, int]:
    read, write = os.pipe()
    with suppress(OSError, AttributeError):
        fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return read, write


def _fork(task_read: int, reply_write: int, parent: int) -> int:
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            # Otherwise the collector would touch, and so copy, every inherited page.
            gc.freeze()
            serve(os.fdopen(task_read, "rb"), os.fdopen(reply_write, "wb"), parent)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    return pid
