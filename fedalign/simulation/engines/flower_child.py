"""The process in which `fedalign.simulation.engines.flower` runs Flower's simulation."""

import json
import logging
import os
import shutil
import sys
import threading
import warnings
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedalign import errors
from fedalign.config.loading import parse_config
from fedalign.errors import InputError, RunError, explain
from fedalign.simulation.engines.flower import end_process_tree
from fedalign.simulation.engines.worker import end_with_parent
from fedalign.util.files import write_text

_finishing = threading.Lock()


def main(scratch: Path) -> None:
    job = json.loads((scratch / "job.json").read_text())

    def orphaned() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        end_process_tree(os.getpid())

    end_with_parent(job["parent"], orphaned)
    _keep_runtime_output_in(scratch / "log")
    try:
        _simulate(job, scratch)
        raise RunError("Flower's runtime stopped before the run did")
    except Exception as error:
        _finish(scratch, error.__cause__ or error)


def _simulate(job: dict[str, Any], scratch: Path) -> None:
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from fedalign.clients.client_app import app as client_app
    from fedalign.simulation.app import ON_ROUND
    from fedalign.simulation.app import app as server_app

    # run_simulation takes no run config, so this hands it over.
    launcher = ServerApp()

    @launcher.main()
    def launch(grid: Grid, context: Context) -> None:
        context.run_config = job["request"]
        if job["pipe"] is not None:
            ON_ROUND.set(partial(_ask_parent, Connection(job["pipe"])))
        try:
            server_app(grid, context)
        except Exception as error:
            _finish(scratch, error)
        _finish(scratch, None)

    workers, gpus = job["workers"], job["gpus"]
    backend: Any = {"init_args": {"address": "local", "num_cpus": workers}}
    if "RAY_ADDRESS" in os.environ:
        backend, engine = {"init_args": {}}, parse_config(job["request"]["resolved"]).engine
        gpus = _cluster_gpus(engine.device)
        workers = gpus if engine.workers == "auto" else workers
    backend["client_resources"] = {"num_cpus": 1, "num_gpus": 1 / -(-workers // gpus) if gpus else 0.0}
    run_simulation(launcher, client_app, job["nodes"], backend_config=backend)


def _ask_parent(pipe: Connection, line: dict[str, Any]) -> bool:
    """Have the parent call its `on_round` with `line`. If that fails, the run fails here in the same way."""
    pipe.send(line)
    if isinstance(answer := pipe.recv(), dict):
        raise getattr(errors, answer["kind"], RunError)(answer["message"])
    return answer


def _cluster_gpus(device: str) -> int:
    """The GPUs of the whole cluster that `engine.device = device` may use."""
    if device not in ("auto", "cuda"):
        return 0
    import ray

    # Flower joins again, with settings of its own.
    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    ray.shutdown()
    if device == "cuda" and not gpus:
        raise InputError('engine.device = "cuda", but the Ray cluster has no GPU')
    return gpus


def _keep_runtime_output_in(log: Path) -> None:
    """Send Flower's and Ray's long output to `log`, so that only fedalign's own lines reach the user."""
    from fedalign.simulation import app

    app.PROGRESS_STREAM = os.fdopen(os.dup(2), "w", buffering=1)
    logging.getLogger("fedalign").addHandler(logging.StreamHandler(app.PROGRESS_STREAM))
    warnings.showwarning = _show_own_warning
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _show_own_warning(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
    if Path(filename).is_relative_to(Path(__file__).parents[1]) and category is UserWarning:
        logging.getLogger("fedalign").warning("warning: %s", message)


def _finish(scratch: Path, error: BaseException | None) -> None:
    """Report to the parent and end at once: an orderly shutdown can hang."""
    with _finishing:
        outcome = error and {"kind": type(error).__name__, "message": explain(error)}
        write_text(scratch / "outcome.json", json.dumps(outcome))
        end_process_tree(os.getpid())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
