"""The server's handle on one worker process."""

import fcntl
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from multiprocessing.connection import wait

from flwr.app import ArrayRecord, Error, Message

from fedalign.engines.worker import CLIENT_FAILED, serve
from fedalign.errors import RunError

_ATTEMPTS = 3
_PIPE_BYTES = 1 << 20


class WorkerProcess:
    """Forking skips seconds of imports and shares their memory; a replacement or a GPU worker starts afresh."""

    def __init__(self, *, fork: bool, environment: dict[str, str]) -> None:
        self._environment = environment
        self._guard, self._stopped = threading.Lock(), False
        self._pid: int | None = None
        self._ready: bool = False
        self._start(fork=fork)

    def ask(self, message: Message, timeout: float | None) -> Message:
        """The ClientApp's reply. A worker that dies is replaced, and the message sent again."""
        for _ in range(_ATTEMPTS):
            try:
                with self._guard:
                    if self._stopped:
                        raise RunError("the engine has stopped")
                    if self._pid is None:
                        self._start(fork=False)
                return self._exchange(message, timeout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._discard()
        raise RunError(f"a worker died {_ATTEMPTS} times on one task, perhaps out of memory; try fewer engine.workers")

    def stop(self) -> None:
        """End the process, from any thread. That also frees a thread that waits in `ask`."""
        with self._guard:
            self._stopped = True
            self._kill()

    def close(self) -> None:
        for pipe in (self._tasks, self._replies):
            with suppress(OSError):
                pipe.close()

    def _exchange(self, message: Message, timeout: float | None) -> Message:
        if not self._ready:
            self._ready = bool(pickle.load(self._replies))
        # A record that the worker already holds, as the round's model, is not sent again.
        records = {key: None if self._sent.get(key) is record else record for key, record in message.content.items()}
        pickle.dump((message.metadata, records), self._tasks, protocol=5)
        self._tasks.flush()
        self._sent |= message.content.array_records
        if not wait([self._replies.fileno()], timeout):
            self._discard()
            return Message(Error(CLIENT_FAILED, f"no reply within strategy.timeout, {timeout:g} s"), reply_to=message)
        return pickle.load(self._replies)

    def _start(self, *, fork: bool) -> None:
        (task_read, task_write), (reply_read, reply_write) = _pipe(), _pipe()
        parent = os.getpid()
        self._child: subprocess.Popen[bytes] | None = None
        if fork:
            self._pid = _fork(task_read, reply_write, parent)
        else:
            command = [sys.executable, "-m", "fedalign.engines.worker", str(task_read), str(reply_write), str(parent)]
            environment = os.environ | self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._child = subprocess.Popen(
                command, env=environment, pass_fds=(task_read, reply_write), start_new_session=True
            )
            self._pid = self._child.pid
        os.close(task_read)
        os.close(reply_write)
        self._tasks, self._replies = os.fdopen(task_write, "wb"), os.fdopen(reply_read, "rb")
        self._sent: dict[str, ArrayRecord] = {}
        self._ready = False

    def _discard(self) -> None:
        with self._guard:
            self._kill()
        self.close()

    def _kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()
        elif self._pid is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        self._pid = None


def _pipe() -> tuple[int, int]:
    read, write = os.pipe()
    with suppress(OSError, AttributeError):
        fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return read, write


def _fork(task_read: int, reply_write: int, parent: int) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            # Otherwise the collector would touch, and so copy, every inherited page.
            gc.freeze()
            serve(os.fdopen(task_read, "rb"), os.fdopen(reply_write, "wb"), parent)
        finally:
            os._exit(1)
    return pid
