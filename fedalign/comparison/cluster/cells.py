"""Run a comparison's cells as tasks on a Ray cluster."""

import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedalign.comparison.cluster import ray_calls
from fedalign.comparison.cluster.connection import Connection
from fedalign.comparison.cluster.node import Study, read_inputs, releases
from fedalign.comparison.folder import NODES_PREFIX, CellOutcome, Outcomes
from fedalign.comparison.plan import Plan
from fedalign.comparison.schedule import CellJob, Progress, cell_job, record_end, waiting_cells
from fedalign.config import Config
from fedalign.errors import InputError, RunError
from fedalign.report.text import counted

_NO_NODE_MINUTES = 10
# NFS may show a folder as it was for up to a minute.
_STALE_SECONDS = 90
_PASSED_ON, _SECRETS = ("FEDALIGN_", "HF_", "WANDB_"), ("TOKEN", "KEY")


def cluster_address(cells: Collection[Config]) -> str | None:
    """The cluster that runs `cells`, if any. Flower's runtime spreads each cell's clients over it instead."""
    address = os.environ.get("RAY_ADDRESS", "")
    # To Ray, "local" means no existing cluster.
    return None if address in ("", "local") or any(one.engine.name != "local" for one in cells) else address


def hardware_notes(outcomes: Iterable[CellOutcome]) -> list[str]:
    """A warning if the runs were trained on several models of CPU, or of GPU."""
    used = [outcome.run.summary.get("hardware", {}) for outcome in outcomes if outcome.run]
    cpus = {one["cpu"] for one in used if one.get("device") == "cpu"}
    gpus = {name for one in used for name in one.get("gpus", [])}
    return [
        f"The runs were trained on different {kind}, which may round differently: {'; '.join(sorted(models))}."
        for kind, models in (("CPUs", cpus), ("GPUs", gpus))
        if len(models) > 1
    ]


@contextmanager
def joined(
    address: str, folder: Path, plan: Plan, cells: Mapping[str, Config], progress: Progress
) -> Iterator["Cluster"]:
    """The cluster at `address`, once its nodes are known to be fit to train `cells` into `folder`."""
    for stale in folder.glob(f"{NODES_PREFIX}*"):
        shutil.rmtree(stale, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=NODES_PREFIX, dir=folder, ignore_cleanup_errors=True) as admitted,
        closing(Connection(address)) as connection,
    ):
        # Ray may run as another user.
        shutil.copymode(folder, admitted)
        connection.join()
        cluster = Cluster(connection, Path(admitted).absolute(), plan, cells, progress)
        cluster.check_nodes()
        yield cluster


class Cluster:
    """Hands a comparison's cells to the nodes of a cluster that it has joined."""

    def __init__(
        self, connection: Connection, admitted: Path, plan: Plan, cells: Mapping[str, Config], progress: Progress
    ) -> None:
        self._call, self._admitted, self._plan, self._cells, self._progress = (
            connection.call,
            admitted,
            plan,
            cells,
            progress,
        )
        devices = {config.engine.device for config in cells.values()}
        has_gpu = any(node.gpus for node in self._call(ray_calls.nodes).values())
        if "mps" in devices:
            raise InputError('engine.device = "mps" cannot run on a Ray cluster; unset RAY_ADDRESS')
        if "cuda" in devices and not has_gpu:
            raise InputError('engine.device = "cuda", but the Ray cluster has no GPU')
        # Decided once, so that no seed trains on a CPU while another does on a GPU.
        self._gpu_devices = devices - {"cpu"} if has_gpu else set()
        self._only_gpus = self._gpu_devices == devices
        self._nodes: dict[str, ray_calls.RayNode] = {}
        self._unfit: set[str] = set()
        self._running: dict[str, CellJob] = {}

    def check_nodes(self) -> None:
        """Refuse the cluster if a node that would get cells is unfit. A later node checks itself."""
        study = self._study()
        self._call(
            ray_calls.share, [str(Path(folder).absolute()) for folder in sys.path], releases(), pickle.dumps(study)
        )
        self._count_nodes()
        unchecked = set(self._nodes)
        for node in unchecked:
            self._call(ray_calls.check, node)
        while unchecked:
            for answer in self._call(ray_calls.answers):
                if answer.unfit:
                    raise InputError(f"the Ray node {self._nodes[answer.name].label} cannot run cells: {answer.unfit}")
                unchecked.remove(answer.name)

    def run_cells(
        self, cells: Mapping[str, Config], outcomes: Outcomes, most_cores: int | None, widen: Callable[[], None]
    ) -> None:
        """As `schedule.run_cells`, on at most `most_cores` cores."""
        waiting, undecided = waiting_cells(self._plan, outcomes)
        last_useful = time.monotonic()
        while waiting or self._running:
            self._progress.expect(len(waiting) + undecided + len(self._running))
            self._count_nodes()
            self._start(waiting, cells, outcomes, most_cores)
            if any(self._fits(job) for job in self._running.values()):
                last_useful = time.monotonic()
            elif time.monotonic() - last_useful > 60 * _NO_NODE_MINUTES:
                raise RunError(f"no node could run a cell for {_NO_NODE_MINUTES} minutes; the same command resumes")
            if too_wide := [name for name, job in self._running.items() if job.cores > 1 and not self._fits(job)]:
                self._call(ray_calls.withdraw, too_wide)
            if answers := self._call(ray_calls.answers):
                for answer in answers:
                    self._take_answer(answer, outcomes)
                widen()
                waiting, undecided = waiting_cells(self._plan, outcomes)
                waiting = [name for name in waiting if name not in self._running]
            self._progress.refresh(list(self._running.values()))

    def _study(self) -> Study:
        from fedalign.runs.plugins import plugin_digests

        # An arm's seeds read the same inputs, and their names begin alike.
        inputs = read_inputs({name.partition("-")[0]: config for name, config in self._cells.items()}.values())
        in_script = [name for config, _ in inputs for name in plugin_digests(config) if name.startswith("__main__:")]
        script = getattr(sys.modules["__main__"], "__file__", None) if in_script else None
        if in_script and not script:
            raise InputError(f"a Ray cluster's nodes cannot import {in_script[0]} from a notebook; move it to a file")
        names = [name for name in os.environ if name.startswith(_PASSED_ON) and not name.endswith(_SECRETS)]
        environment = {name: os.environ[name] for name in names}
        return Study(self._admitted, Path.cwd(), environment, script, bool(self._gpu_devices), inputs)

    def _count_nodes(self) -> None:
        """Find the nodes that can take cells now, and say so if they have changed."""
        found = self._call(ray_calls.nodes).items()
        nodes = {key: node for key, node in found if key not in self._unfit and (node.gpus or not self._only_gpus)}
        if nodes != self._nodes:
            cores, gpus = sum(node.cores for node in nodes.values()), sum(node.gpus for node in nodes.values())
            sizes = [] if self._only_gpus else [counted(cores, "core")]
            if self._gpu_devices:
                sizes.append(counted(gpus, "GPU"))
            self._progress.say(f"Using {counted(len(nodes), 'Ray node')} with {' and '.join(sizes)}")
        self._nodes = nodes

    def _start(
        self, waiting: list[str], cells: Mapping[str, Config], outcomes: Outcomes, most_cores: int | None
    ) -> None:
        sizes = [node.cores for node in self._nodes.values()]
        share = cores_each(sizes, len(waiting) + len(self._running), most_cores)
        # More than fit, so that no core waits for this process, and an autoscaler sees the demand.
        limit = most_cores or 2 * max(1, sum(sizes))
        while waiting and (free := limit - sum(job.cores for job in self._running.values())) > 0:
            name = waiting.pop(0)
            on_gpu, path = cells[name].engine.device in self._gpu_devices, outcomes[name].path.absolute()
            job = cell_job(name, cells[name], path, 1 if on_gpu else min(share, free), self._plan)
            self._running[name] = job
            self._call(ray_calls.train, job, int(on_gpu), self._unfit)

    def _fits(self, job: CellJob) -> bool:
        gpus = int(job.config.engine.device in self._gpu_devices)
        return any(node.cores >= job.cores and node.gpus >= gpus for node in self._nodes.values())

    def _take_answer(self, answer: ray_calls.Answer, outcomes: Outcomes) -> None:
        job, node = self._running.pop(answer.name), self._nodes.get(answer.node or "")
        if answer.node and answer.unfit:
            if answer.node not in self._unfit:
                self._progress.say(f"The Ray node {node.label if node else answer.node} is left out: {answer.unfit}")
            self._unfit.add(answer.node)
        elif not answer.was_withdrawn:
            if not answer.error:
                _await_files(job, outcomes)
            record_end(job.name, answer.error, self._plan, outcomes, self._progress)


def cores_each(sizes: Collection[int], cells: int, most: int | None) -> int:
    """The most cores that each of so many `cells` can have at once, on nodes of these `sizes` and within `most`.

    >>> cores_each([8, 8], 3, None), cores_each([8, 2], 1, None), cores_each([8, 8], 3, 6), cores_each([8], 20, None)
    (4, 8, 2, 1)
    """
    shares = range(1, min(max(sizes, default=1), (most or sum(sizes)) // cells) + 1)
    return max((share for share in shares if sum(size // share for size in sizes) >= cells), default=1)


def _await_files(job: CellJob, outcomes: Outcomes) -> None:
    """Wait until this machine sees that `job` has ended, as its node has said."""
    deadline = time.monotonic() + _STALE_SECONDS
    while True:
        # Listing a folder makes a network file system refresh its cache.
        with suppress(OSError):
            for folder in (job.path.parents[1], job.path.parent, job.path):
                list(folder.iterdir())
        outcomes.forget(job.name)
        if outcomes[job.name].status != "unfinished" or time.monotonic() > deadline:
            return
        time.sleep(0.5)
