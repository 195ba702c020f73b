"""Train one cell in a worker process, which stays warm for the next."""

import logging
import signal
import sys
import warnings
from dataclasses import dataclass, field
from multiprocessing.spawn import import_main_path
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from fedalign.config import Config
from fedalign.config.ignored import IgnoredSettingWarning
from fedalign.errors import DivergedError, WorkerLostError, explain

if TYPE_CHECKING:
    from fedalign.simulation.engines.process import WorkerProcess

STOP_SECONDS = 20
"""How long a running cell gets to record that it was stopped."""


@dataclass(frozen=True)
class Job:
    name: str
    config: Config
    path: Path
    cores: int
    plugins: dict[str, str] | None = None
    """The digests of the user's code as the comparison began."""
    script: str | None = field(default_factory=lambda: getattr(sys.modules["__main__"], "__file__", None))


def train_on(job: Job, worker: "WorkerProcess") -> str | None:
    """Have `worker` train `job`. Returns why it failed, or None if it completed or diverged."""
    try:
        error: str | None = worker.call(_train, lambda: job, None, attempts=2)
    except WorkerLostError:
        return f"its process died with status {worker.exit_status}; it may have run out of memory"
    if error and job.config.engine.device != "cpu" and worker.started_afresh:
        # After some errors CUDA refuses all further work in that process.
        worker.discard()
    return error


def _train(job: Job) -> str | None:
    from fedalign.runs.plugins import changed_plugins, keep_loaded_plugins, plugin_digests
    from fedalign.simulation.launch import run

    signal.signal(signal.SIGTERM, _interrupt_once)
    keep_loaded_plugins()
    # The plan's notes name the settings that no arm uses.
    warnings.simplefilter("ignore", IgnoredSettingWarning)
    # A Flower strategy logs two lines a round, which would bury the comparison's own.
    logging.getLogger("flwr").addFilter(_is_warning)
    try:
        if job.script and any(name.startswith("__main__:") for name in job.plugins or ()):
            # It does nothing in a forked worker, which has the script already.
            import_main_path(job.script)
        if job.plugins and (changed := changed_plugins(job.plugins, plugin_digests(job.config))):
            return f"the code of {changed} was edited during the comparison"
        run(job.config, out=job.path, resume=True)
    except DivergedError:
        return None
    except Exception as error:
        return explain(error)
    return None


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def _interrupt_once(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt
