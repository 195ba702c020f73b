"""`fedalign.comparison.pool`, on the engines' pool."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from fedalign.comparison.cells import STOP_SECONDS, Job, train_on
from fedalign.engines import pool
from fedalign.hardware import core_count


@dataclass(frozen=True)
class Ending:
    job: Job
    error: str | None
    crashed: bool = False


class Pool:
    def __init__(self, *, fork: bool) -> None:
        self._pool, self._jobs = pool.Pool(core_count(), fork=fork, fork_again=True), dict[Future[str | None], Job]()

    def running(self) -> list[Job]:
        return list(self._jobs.values())

    def start(self, job: Job) -> None:
        self._jobs[self._pool.submit(partial(train_on, job))] = job

    def wait(self, seconds: float) -> list[Ending]:
        return [Ending(self._jobs.pop(one), one.result()) for one in wait(self._jobs, seconds, FIRST_COMPLETED).done]

    def close(self) -> None:
        self._pool.close(STOP_SECONDS)
