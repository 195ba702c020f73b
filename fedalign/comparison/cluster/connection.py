"""Reach the Ray cluster that RAY_ADDRESS names, from a process that always ends with this one."""

import operator
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fedalign.comparison.cluster import ray_calls
from fedalign.comparison.schedule import STOP_SECONDS
from fedalign.errors import InputError, RunError, WorkerLostError

Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_JOIN_SECONDS = 90


class Connection:
    """A child process that joins the cluster and makes every call to Ray."""

    def __init__(self, address: str) -> None:
        import torch

        from fedalign.simulation.engines.pool import Pool

        self._address, self._is_joined = address, False
        # Neither CUDA, nor a Ray that the caller may be using, survives a fork. A new process also imports Ray after
        # fedalign has switched off the upload of the working directory under `uv run`.
        can_fork = sys.platform == "linux" and not torch.cuda.is_available() and "ray" not in sys.modules
        self._pool = Pool(1, fork=can_fork)

    def join(self) -> None:
        try:
            problem = _why_unreachable(self._address) or self.call(ray_calls.join, self._address, timeout=_JOIN_SECONDS)
        except RunError:
            problem = f"Ray did not connect within {_JOIN_SECONDS} seconds"
        if problem:
            raise InputError(
                f"cannot join the Ray cluster at RAY_ADDRESS={self._address}: {problem.rstrip('.')}. "
                "Start the comparison on one of its nodes, or unset RAY_ADDRESS to use this machine alone"
            )
        self._is_joined = True

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
        """Call `function(*arguments)` in the process that has joined."""
        bound = partial(function, *arguments)
        try:
            return self._pool.submit(lambda worker: worker.call(operator.call, lambda: bound, timeout, 1)).result()
        except (WorkerLostError, TimeoutError):
            self._is_joined = False
            raise RunError(f"lost the Ray cluster at {self._address}; the same command resumes") from None

    def close(self) -> None:
        try:
            if self._is_joined:
                # This waits behind any call that was interrupted, and such a call may hang on a lost cluster.
                future = self._pool.submit(lambda worker: worker.call(operator.call, lambda: ray_calls.leave, None, 1))
                with suppress(RunError, TimeoutError):
                    future.result(STOP_SECONDS + 5)
        finally:
            self._pool.close()


def _why_unreachable(address: str) -> str | None:
    """Why nothing listens at `address`, if so. Ray would go on trying for many minutes."""
    if address == "auto":
        return None
    try:
        place = urlsplit(f"//{address}")
        if place.netloc != address or not place.hostname or not place.port:
            raise ValueError
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except ValueError:
        return "it must be the head's HOST:PORT, or auto"
    except OSError as error:
        return error.strerror or str(error)
    return None
