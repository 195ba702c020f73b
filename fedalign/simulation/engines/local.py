"""The embedded engine: a Flower Grid over worker processes."""

import gc
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedalign.clients.messages import array_records, record_bytes
from fedalign.simulation.app import app, requested_config
from fedalign.simulation.engines.pool import Pool
from fedalign.simulation.engines.worker import answer_all
from fedalign.training import streams
from fedalign.util.kernels import restoring_kernels

_RUN_ID = _SERVER_NODE = 1
_FIRST_NODE = 2
_WAITING_BYTES = 128 << 20
_WAITING_PER_WORKER = 16
# A wave's replies are all held until its last client ends.
_WAVE, _WAVE_BYTES = 256, 1 << 30
_CPU_WAVE, _CPU_WAVE_BYTES = 32, 4 << 20


def run_local(request: dict[str, Any], workers: int, device: torch.device) -> None:
    """Run the ServerApp with the run config `request`, and its clients in so many `workers` on `device`."""
    config = requested_config(request)
    lanes = 1 if config.engine.lanes == "auto" and not streams.can_capture(device) else config.engine.lanes
    grid = LocalGrid(workers, device, lanes, is_timed=workers > 0 and config.strategy.has_timeout)
    try:
        with restoring_kernels():
            app(grid, Context(_RUN_ID, _SERVER_NODE, {}, RecordDict(), request))
    finally:
        grid.close()
        if device.type == "cuda" and not workers:
            # This process may live on, as a comparison's or a notebook's does, and the next run sizes its lanes anew.
            gc.collect()
            # After a failed capture this can raise (pytorch#180395), though the run went on eagerly and is whole.
            with suppress(RuntimeError):
                torch.cuda.empty_cache()


def claim_identity() -> None:
    """Set Flower's task identity, without which it builds no Message outside its own runtimes."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, _SERVER_NODE, 1


class LocalGrid(Grid):
    """Gives messages to the next free worker, and yields replies in the messages' order as they come.

    Args:
        workers: Worker processes; with 0, clients run in this one.
        device: Where they train.
        lanes: How many clients a worker trains side by side.
        is_timed: A worker gets one client at a time, so that a timeout loses only that client.
    """

    embedded = True

    def __init__(
        self, workers: int, device: torch.device, lanes: int | Literal["auto"] = 1, *, is_timed: bool = False
    ) -> None:
        claim_identity()
        self._is_timed = is_timed
        self._count, self._on_cuda, self._lanes = workers, device.type == "cuda", lanes
        self.device = device if not workers and device.type != "mps" else torch.device("cpu")
        """Where the server may keep its tensors. Apple's GPUs lack the float64 that it needs."""
        self._run = Run.create_empty(_RUN_ID)
        # Neither CUDA, nor autograd on a machine that has it, survives a fork.
        self._pool = Pool(workers, fork=sys.platform == "linux" and not torch.cuda.is_available(), gpus=self._on_cuda)
        self._pushed: dict[str, Future[list[Message]]] = {}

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
        pushed = {uuid.uuid4().hex: self._submit([message], None) for message in messages}
        self._pushed |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ready = [key for key in message_ids if key in self._pushed and self._pushed[key].done()]
        return [self._pushed.pop(key).result()[0] for key in ready]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """`timeout` counts for each message, from when a worker takes it."""
        waiting: deque[tuple[Future[list[Message]], int]] = deque()

        def next_reply() -> Message:
            future, index = waiting.popleft()
            # Taken out, so that a reply's memory is freed once the server has used it.
            reply, future.result()[index] = future.result()[index], None  # type: ignore[call-overload]
            return reply

        for wave, size, shares in self._waves(iter(messages)):
            # Dealt in turn, so that each worker gets its share of the long clients.
            futures = [self._submit(wave[first::shares], timeout) for first in range(shares)]
            waiting.extend((futures[index % shares], index // shares) for index in range(len(wave)))
            most = _WAITING_PER_WORKER * self._count * (len(wave) if self._lanes == 1 else 1)
            ahead = max(self._count + 1, min(_WAITING_BYTES // size, most))
            while len(waiting) > (ahead if self._count else 0):
                yield next_reply()
        while waiting:
            yield next_reply()

    def close(self) -> None:
        self._pool.close()

    def _waves(self, unsent: Iterator[Message]) -> Iterator[tuple[list[Message], int, int]]:
        """The messages to hand out together, the bytes of one message, and the number of workers to deal them to."""
        workers, sent, ready = max(1, self._count), 0, list(islice(unsent, 1))
        while ready:
            size = 1 + sum(map(record_bytes, array_records(ready[0].content).values()))
            if ready[0].metadata.message_type != MessageType.TRAIN or self._is_timed:
                count = shares = 1
            elif self._lanes != 1:
                # A lane that finishes early takes the next client of its wave.
                count = workers * max(1 if self._lanes == "auto" else self._lanes, min(_WAVE, _WAVE_BYTES // size))
                shares = workers
            else:
                # Several small clients share the cost of a call. Waves grow from one client, since the first are the
                # longest, and shrink towards the end, so that the workers finish together.
                count, shares = max(1, min(_CPU_WAVE, _CPU_WAVE_BYTES // size, sent // (4 * workers))), 1
                if self._count > 1 and count > 1:
                    ready += islice(unsent, max(0, 2 * workers * count - len(ready)))
                    count = max(1, min(count, len(ready) // (2 * workers)))
            ready += islice(unsent, max(0, count - len(ready)))
            wave, ready = ready[:count], ready[count:]
            yield wave, size, min(shares, len(wave))
            sent, ready = sent + len(wave), ready or list(islice(unsent, 1))

    def _submit(self, batch: list[Message], timeout: float | None) -> Future[list[Message]]:
        if self._count:
            return self._pool.submit(lambda worker: worker.ask_all(batch, timeout))
        done: Future[list[Message]] = Future()
        done.set_result(answer_all(batch))
        return done
