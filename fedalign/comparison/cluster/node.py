"""What a Ray task does on its node: check that the node is fit for the comparison, and train a cell."""

import hashlib
import importlib
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from multiprocessing.spawn import import_main_path
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedalign.comparison.schedule import STOP_SECONDS, train_on
from fedalign.config import Config
from fedalign.config.model import HUBS
from fedalign.errors import InputError, explain
from fedalign.runs.resuming import LOCK_FILE
from fedalign.util.version import VERSION

if TYPE_CHECKING:
    from fedalign.simulation.engines.pool import WorkerProcess

Inputs = list[tuple[Config, dict[str, str | None]]]
"""Configs, each with a digest of every input that it reads. The keys name the inputs in errors."""

_LIBRARIES = ("torch", "numpy", "scipy", "flwr")
_EXTRAS = ("timm", "transformers", "peft")
# NFS frees a lost machine's locks when its lease ends, by default after 90 seconds.
_LOCK_MINUTES = 10


@dataclass(frozen=True)
class Study:
    """What every node is told of a comparison."""

    admitted: Path
    """A new folder inside the comparison's. Each node that is fit leaves a file there."""
    directory: Path
    environment: dict[str, str]
    """Variables for a node that does not set them itself."""
    script: str | None
    """The user's script, if a config names code in it."""
    uses_gpus: bool
    inputs: Inputs


def releases() -> dict[str, str]:
    """The release of fedalign, and of each library that computes for it, with the extras that are in use."""
    return {name: _release(name) for name in ("fedalign", *_LIBRARIES, *filter(sys.modules.get, _EXTRAS))}


def _check_releases(expected: Mapping[str, str]) -> None:
    """Refuse this node if a library has another release than `expected`."""
    for name, release in expected.items():
        if (own := _release(name)) != release:
            raise InputError(f"it has {name} {own}, and this machine has {release}")


def read_inputs(configs: Iterable[Config]) -> Inputs:
    from fedalign.runs.identity import Fingerprints, file_fingerprints
    from fedalign.runs.plugins import plugin_digests

    inputs: Inputs = []
    fingerprints = Fingerprints()
    for config in configs:
        model = config.model
        digests: dict[str, str | None] = {f"the code of {name}": one for name, one in plugin_digests(config).items()}
        split = f" or {config.partition.file}" if config.partition.name == "file" else ""
        digests[f"the data set {config.data.name}{split}"] = fingerprints.data(config)
        digests |= {f"the file in {key}": one for key, one in file_fingerprints(config).items()}
        if model.name in HUBS:
            digests[f"the pretrained model {model.pretrained}"] = fingerprints.pretrained(config)
        if model.init:
            digests[f"model.init, {model.init},"] = fingerprints.init(config)
        inputs.append((config, digests))
    return inputs


def check_inputs(expected: Inputs) -> None:
    """Refuse this node if it reads other content than `expected` for some input."""
    for (_, theirs), (_, own) in zip(expected, read_inputs(config for config, _ in expected), strict=True):
        if differing := [name for name in theirs | own if theirs.get(name) != own.get(name)]:
            raise InputError(f"{differing[0]} differs there from this machine's")


@cache
def _release(name: str) -> str:
    if name != "fedalign":
        # A machine with no GPU may have the "+cpu" build of the same PyTorch.
        return version(name).partition("+")[0]
    # Checkouts of different commits have the same version number.
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("[!.]*.py"))))
    return f"{VERSION} (source {hashlib.sha256(sources).hexdigest()[:8]})"


def serve(node: str, has_gpu: bool, expected: Mapping[str, str], *arguments: bytes) -> str | None:
    """Train a cell and return as `train_on` does. Raises if the node is not fit.

    The `arguments` are a `Study`, and a `CellJob` or else None for the check alone.
    """
    # The arguments stay pickled until this passes, since another release may not be able to read them.
    _check_releases(expected)
    study, job = pickle.loads(arguments[0]), pickle.loads(arguments[1])
    _enter(study)
    # A script's `ray start &` ignores SIGINT, by which Ray cancels a task.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not (study.admitted / node).exists():
        check = partial(_admit, node=node, has_gpu=has_gpu)
        if fault := _in_child(lambda worker: worker.call(check, lambda: study, None, attempts=1)):
            raise InputError(fault)
    try:
        return None if job is None else _await_lock(job.path) or _in_child(partial(train_on, job))
    except KeyboardInterrupt:
        from fedalign.runs.folder import mark_stopped

        # On a busy node the cell may have been killed before it could say so itself.
        mark_stopped(job.path, "interrupted")
        raise


def _enter(study: Study) -> None:
    if not study.admitted.is_dir():
        raise InputError(f"it does not share {study.admitted.parent} with this machine; give --out a shared folder")
    if not study.directory.is_dir():
        raise InputError(f"it lacks the working directory, {study.directory}; start from one that every node has")
    os.chdir(study.directory)
    for name, value in study.environment.items():
        os.environ.setdefault(name, value)
    if not study.uses_gpus:
        # Or "auto" would take a GPU that Ray has not handed out.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _in_child(call: Callable[["WorkerProcess"], Any]) -> Any:
    """Make `call` with a new process. Ray reuses its worker, perhaps with another GPU, so that must not start CUDA."""
    from fedalign.simulation.engines.pool import Pool

    # Imported before the fork, so that the next cell finds it loaded.
    importlib.import_module("fedalign.simulation.launch")
    pool = Pool(1, fork=sys.platform == "linux", fork_again=True)
    try:
        future = pool.submit(call)
        # Ray's cancelling does not interrupt a wait.
        while not future.done():
            wait([future], 0.2)
        return future.result()
    finally:
        pool.close(STOP_SECONDS)


def _admit(study: Study, node: str, has_gpu: bool) -> str | None:
    """Record that this node is fit for `study`, or return why it is not."""
    # The machine that starts the comparison has shown the same warnings.
    warnings.simplefilter("ignore")
    try:
        if study.script:
            import_main_path(study.script)
        check_inputs(study.inputs)
    except Exception as error:
        return explain(error)
    if study.uses_gpus and has_gpu and not _finds_gpu():
        return 'Ray counts a GPU there, but PyTorch finds none; install a CUDA build, or set engine.device = "cpu"'
    try:
        (study.admitted / node).touch()
    except OSError as error:
        return f"it cannot write in {study.admitted.parent}: {error.strerror}"
    return None


def _finds_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _await_lock(cell: Path) -> str | None:
    """Wait until no one holds `cell`, or say why not. A node that is cut off may still write, so no lock is broken."""
    lock = FileLock(cell / LOCK_FILE)
    with suppress(Timeout), lock.acquire(timeout=2):
        return None
    print(f"Waiting for the lock on {cell}, which a lost node may still hold", file=sys.stderr, flush=True)
    with suppress(Timeout), lock.acquire(timeout=60 * _LOCK_MINUTES):
        return None
    return f"its folder stayed locked for {_LOCK_MINUTES} minutes; if nothing writes it, delete {lock.lock_file}"
