"""The process in which `fedalign.engines.flower` runs Flower's simulation."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from fedalign.engines.flower import end_process_tree
from fedalign.engines.lifetime import end_with_parent
from fedalign.errors import InputError, RunError
from fedalign.files import write_text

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
    from fedalign.server.app import app as server_app

    # run_simulation takes no run config, so this hands it over.
    launcher = ServerApp()

    @launcher.main()
    def launch(grid: Grid, context: Context) -> None:
        context.run_config = job["request"]
        try:
            server_app(grid, context)
        except Exception as error:
            _finish(scratch, error)
        _finish(scratch, None)

    workers, gpus = job["workers"], job["gpus"]
    share = 1 / -(-workers // gpus) if gpus else 0.0
    backend: Any = {"client_resources": {"num_cpus": 1, "num_gpus": share}, "init_args": {}}
    if "RAY_ADDRESS" not in os.environ:
        backend["init_args"] = {"address": "local", "num_cpus": workers}
    run_simulation(launcher, client_app, job["nodes"], backend_config=backend)


def _keep_runtime_output_in(log: Path) -> None:
    """Flower and Ray write to the standard streams at length; only fedalign's own lines reach the user."""
    import logging

    from fedalign.server import progress

    progress.STREAM = os.fdopen(os.dup(2), "w", buffering=1)
    logging.getLogger("fedalign").addHandler(logging.StreamHandler(progress.STREAM))
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _finish(scratch: Path, error: BaseException | None) -> None:
    """Report to the parent and end at once: an orderly shutdown can hang."""
    with _finishing:
        kind = type(error).__name__
        message = str(error) if isinstance(error, InputError | RunError) else f"{kind}: {error}"
        write_text(scratch / "outcome.json", json.dumps(error and {"kind": kind, "message": message}))
        end_process_tree(os.getpid())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
