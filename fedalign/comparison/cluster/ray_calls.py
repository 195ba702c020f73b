"""The calls to Ray, which `Connection` makes in a child process.

Ray takes over its driver's SIGTERM, cannot be stopped while it connects, and ends the driver when the cluster is lost.
"""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fedalign.comparison.schedule import STOP_SECONDS, CellJob

_RETRIES = 5
# Otherwise Ray hides a node's GPUs from the task that checks it.
_VARIABLES = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}

_tasks: dict[Any, str] = {}
_start: Callable[..., Any]


@dataclass(frozen=True)
class RayNode:
    label: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Answer:
    """How the task of that `name` ended."""

    name: str
    node: str | None = None
    unfit: str | None = None
    """Why `node` cannot take part. It then trained nothing."""
    error: str | None = None
    was_withdrawn: bool = False


def join(address: str) -> str | None:
    """Join the cluster at `address`. Returns why that failed, if it did."""
    os.environ.update(_VARIABLES, RAY_COLOR_PREFIX="0")
    # Standard output is for the tables.
    sys.stdout = sys.stderr
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, runtime_env={"env_vars": _VARIABLES})
    except Exception as error:
        return f"{error} {error.__cause__ or ''}".strip()
    return None


def nodes() -> dict[str, RayNode]:
    """The living nodes that have a core to give, by their ids."""
    import ray

    return {
        node["NodeID"]: RayNode(
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            cores,
            int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"] and (cores := int(node["Resources"].get("CPU", 0)))
    }


def share(search_path: list[str], releases: dict[str, str], study: bytes) -> None:
    """Set what every task is given."""
    global _start
    import ray

    # Ray sends a nested function as code, so even a node without fedalign can answer.
    def cell(study: bytes, job: bytes) -> tuple[str, str | None, str | None]:
        node = ray.get_runtime_context().get_node_id()
        sys.path += [folder for folder in search_path if folder not in sys.path]
        try:
            from fedalign.comparison.cluster.node import serve
        except Exception as error:
            return node, f"it lacks this release of fedalign ({error})", None
        try:
            has_gpu = any(one["NodeID"] == node and "GPU" in one["Resources"] for one in ray.nodes())
            return node, None, serve(node, has_gpu, releases, study, job)
        except Exception as error:
            return node, str(error), None

    task, stored = ray.remote(cell), ray.put(study)

    def start(job: CellJob | None, **options: Any) -> Any:
        return task.options(name=job.name if job else "check", **options).remote(stored, pickle.dumps(job))

    _start = start


def check(node: str) -> None:
    """Start a task that only checks `node`. The task waits for no core, so a busy node answers too."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    _tasks[_start(None, num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))] = node


def train(job: CellJob, gpus: int, avoided: Collection[str]) -> None:
    """Start a task that trains `job`. If the node is lost, Ray starts the task again on another node."""
    selector = {"ray.io/node-id": f"!in({','.join(avoided)})"} if avoided else None
    _tasks[_start(job, num_cpus=job.cores, num_gpus=gpus, max_retries=_RETRIES, label_selector=selector)] = job.name


def answers() -> list[Answer]:
    """The answers of the tasks that have ended, after waiting up to a second for the first."""
    import ray

    ray.wait(list(_tasks), timeout=1)
    found = []
    for task in ray.wait(list(_tasks), num_returns=len(_tasks), timeout=0)[0]:
        name = _tasks.pop(task)
        try:
            found.append(Answer(name, *ray.get(task)))
        except ray.exceptions.TaskCancelledError:
            found.append(Answer(name, was_withdrawn=True))
        except ray.exceptions.RayError as error:
            found.append(Answer(name, error="Ray gave it up: " + str(error).strip().partition("\n")[0]))
    return found


def withdraw(names: Collection[str]) -> None:
    """Cancel the tasks with these `names`. A cell that is training is stopped as by Ctrl-C."""
    import ray

    for task in (task for task, name in _tasks.items() if name in names):
        ray.cancel(task)


def leave() -> None:
    """Give the cells time to record that they were stopped. Ray kills what is left when this process ends."""
    import ray

    withdraw(set(_tasks.values()))
    if _tasks:
        ray.wait(list(_tasks), num_returns=len(_tasks), timeout=STOP_SECONDS)
    ray.shutdown()
