"""The embedded engine: a Flower Grid over worker processes."""

import os
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import Any

import torch
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedalign.engines.process import WorkerProcess
from fedalign.engines.worker import answer
from fedalign.messages import record_bytes
from fedalign.server.app import app

_RUN_ID = _SERVER_NODE = 1
_FIRST_NODE = 2
_WAITING_BYTES = 128 << 20
_WAITING_PER_WORKER = 16


def run_local(request: dict[str, Any], workers: int, device: torch.device) -> None:
    grid = LocalGrid(workers, device)
    try:
        app(grid, Context(_RUN_ID, _SERVER_NODE, {}, RecordDict(), request))
    finally:
        grid.close()


def claim_identity() -> None:
    """Flower builds no Message outside its own runtimes until this private class is set."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, _SERVER_NODE, 1


class LocalGrid(Grid):
    """Gives each message to the next free worker, and yields replies in the messages' order as they come."""

    embedded = True

    def __init__(self, workers: int, device: torch.device) -> None:
        claim_identity()
        self._count, self._device = workers, device
        self._run = Run.create_empty(_RUN_ID)
        self._workers: list[WorkerProcess] = []
        self._idle: LifoQueue[WorkerProcess] = LifoQueue()
        self._threads = ThreadPoolExecutor(max(1, workers))
        self._pushed: dict[str, Future[Message]] = {}

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> Iterable[int]:
        return range(_FIRST_NODE, _FIRST_NODE + max(1, self._count))

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {uuid.uuid4().hex: self._submit(message, None) for message in messages}
        self._pushed |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ready = [key for key in message_ids if key in self._pushed and self._pushed[key].done()]
        return [self._pushed.pop(key).result() for key in ready]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """`timeout` counts for each message, from when a worker takes it."""
        waiting: deque[Future[Message]] = deque()
        for message in messages:
            waiting.append(self._submit(message, timeout))
            size = 1 + sum(map(record_bytes, message.content.array_records.values()))
            ahead = max(self._count + 1, min(_WAITING_BYTES // size, _WAITING_PER_WORKER * self._count))
            while len(waiting) > (ahead if self._count else 0):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _submit(self, message: Message, timeout: float | None) -> Future[Message]:
        if not self._count:
            done: Future[Message] = Future()
            done.set_result(answer(message))
            return done
        # Started at the first message, so that they inherit the loaded experiment and precede our threads.
        while len(self._workers) < self._count:
            self._workers.append(self._new_worker(len(self._workers)))
            self._idle.put(self._workers[-1])
        return self._threads.submit(self._ask, message, timeout)

    def _ask(self, message: Message, timeout: float | None) -> Message:
        worker = self._idle.get()
        try:
            return worker.ask(message, timeout)
        finally:
            self._idle.put(worker)

    def _new_worker(self, index: int) -> WorkerProcess:
        environment = {"OMP_NUM_THREADS": "1"}
        if self._device.type == "cuda":
            gpus = torch.cuda.device_count()
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
            environment["CUDA_VISIBLE_DEVICES"] = visible[index % gpus]
        # Neither CUDA, nor autograd on a machine that has it, survives a fork.
        return WorkerProcess(fork=sys.platform == "linux" and not torch.cuda.is_available(), environment=environment)
