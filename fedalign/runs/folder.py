"""Write a run folder so that a kill at any moment leaves it resumable."""

import os
import platform
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fedalign.config import dump_config, load_config
from fedalign.data.description import DESCRIPTION_FILE
from fedalign.errors import DivergedError, InputError, RunError, explain
from fedalign.models.backbone import Backbone, weights_fingerprint
from fedalign.runs import record
from fedalign.runs.checkpoint import Checkpoint, read_checkpoint, write_tensors
from fedalign.runs.experiment import Experiment
from fedalign.runs.inputs import describe_first_weights, has_same_init, names_same_init, recorded_init
from fedalign.runs.loggers import TensorBoardLog, WandbLog
from fedalign.runs.metrics import main_score
from fedalign.runs.migrations.checkpoints import migrate_state_folder
from fedalign.runs.plugins import changed_plugins
from fedalign.runs.resuming import LOCK_FILE, check_folder, is_partial
from fedalign.runs.summary import Totals, to_json
from fedalign.training import hardware
from fedalign.training.schedules import Schedule
from fedalign.util.files import write_text
from fedalign.util.version import VERSION

# A killed run's workers may hold the lock for a moment longer.
_LOCK_SECONDS = 2


def mark_stopped(path: Path, status: str, error: str | None = None) -> None:
    """Correct the summary of a run whose process was ended from outside."""
    with suppress(InputError, OSError, Timeout), FileLock(path / LOCK_FILE, timeout=_LOCK_SECONDS):
        summary = record.read_json(path / record.SUMMARY_FILE)
        if summary.get("status") == "running":
            write_text(path / record.SUMMARY_FILE, to_json(summary | {"status": status, "error": error}, indent=2))


def _status(error: BaseException | None) -> str:
    if error is None:
        return "completed"
    return (
        "diverged" if isinstance(error, DivergedError) else "failed" if isinstance(error, Exception) else "interrupted"
    )


class RunFolder:
    """Locked while it is open. Leaving it records how the run ended, and writes the report."""

    def __init__(
        self,
        path: Path,
        experiment: Experiment,
        parameters: int,
        *,
        resume: bool,
        allow_changed_code: bool = False,
        start: Callable[[Checkpoint | None], None] = lambda checkpoint: None,
        check_resume: Callable[[Path, dict[str, Any]], None] = lambda folder, last_line: None,
    ) -> None:
        self._allow_changed_code, self._start, self._check_resume = allow_changed_code, start, check_resume
        self.path, self._experiment, self._config, self._resume = path, experiment, experiment.config, resume
        self._lock = FileLock(path / LOCK_FILE, timeout=_LOCK_SECONDS)
        self._totals = Totals(main_score(self._config).name)
        self._checkpoint: Checkpoint | None = None
        self._checkpoint_round: int | None = None
        self._loggers: list[TensorBoardLog | WandbLog] = []
        self._facts: dict[str, Any] = {
            "parameters": parameters,
            "test_examples": experiment.federation.size("test", 0),
            "data_fingerprint": experiment.fingerprint,
            "versions": {"fedalign": VERSION, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "flwr", "numpy")},
            "plugins": experiment.plugins,
            # The clients' replies tell the device.
            "hardware": hardware.describe(torch.device("cpu")) | {"device": None},
        }
        if self._config.model.init:
            self._facts["init_fingerprint"] = weights_fingerprint(experiment.initial_state(experiment.seeded_model()))
        if ":" in self._config.model.name:
            self._facts["first_weights"] = describe_first_weights(experiment.seeded_model())
        self.already_complete = False
        """The folder holds the finished run, and is left as it is."""

    def __enter__(self) -> Self:
        self._check()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another process is writing {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        try:
            self._check()
            self._open()
        except BaseException as error:
            self._lock.release()
            if isinstance(error, OSError):
                raise self._with_resume_point(error) from error
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._end(error)
        except OSError as failure:
            error = failure
        finally:
            self._lock.release()
        if isinstance(error, OSError):
            raise self._with_resume_point(error) from error

    def resume_point(self) -> Checkpoint | None:
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def begin_training(self) -> None:
        self._facts["first_round_at"] = time.time()

    def note_hardware(self, figures: dict[str, Any]) -> None:
        self._facts["hardware"] |= figures

    def log(self, line: dict[str, Any]) -> None:
        with (self.path / record.METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(to_json(line))
        self._totals.add(line)
        for logger in self._loggers:
            logger.add(line)

    def save(self, model: dict[str, Tensor] | None, checkpoint: Checkpoint, backbone: Backbone | None = None) -> None:
        # The checkpoint goes last: it vouches for the metrics and the model up to its round.
        with (self.path / record.METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())
        for name, state in ((record.MODEL_FILE, model), (record.EMA_FILE, checkpoint.parts.get("ema"))):
            if model is None:
                # An extended run must not keep its shorter self's model.
                (self.path / name).unlink(missing_ok=True)
            elif state:
                write_tensors(self.path / name, backbone.whole(state) if backbone else state)
        checkpoint.write(self.path / record.CHECKPOINT_FILE)
        self._checkpoint_round = checkpoint.round
        self._write_summary("running")

    def save_client(self, client: int, state: dict[str, Tensor], *, first: bool, backbone: str = "") -> None:
        """`backbone` is the digest of the frozen weights that `state` leaves out, if any."""
        folder = self.path / "clients"
        folder.mkdir(exist_ok=True)
        # An extended run's last round may have other clients than its old one.
        for stale in [*folder.glob("client-*.safetensors"), *filter(is_partial, folder.iterdir())] if first else []:
            stale.unlink()
        write_tensors(folder / f"client-{client}.safetensors", state, {"backbone": backbone} if backbone else None)

    def _check(self) -> None:
        check_folder(self.path, self._config, resume=self._resume, fingerprint=self._experiment.fingerprint)

    def _open(self) -> None:
        path, federation = self.path, self._experiment.federation
        summary = record.read_json(path / record.SUMMARY_FILE) if (path / record.SUMMARY_FILE).exists() else {}
        # A finished run needs no checkpoint, which people delete to save space.
        self.already_complete = (summary.get("status"), summary.get("rounds")) == ("completed", self._config.rounds)
        done = self._config.rounds if self.already_complete else 0
        if not self.already_complete and (path / record.CHECKPOINT_FILE).exists():
            self._checkpoint = read_checkpoint(path / record.CHECKPOINT_FILE)
            done = self._checkpoint_round = self._checkpoint.round
        kept = record.read_metrics(path / record.METRICS_FILE)[:done]
        if [line.get("round") for line in kept] != list(range(1, done + 1)):
            raise InputError(f"cannot resume {path}: {record.METRICS_FILE} lacks rounds up to {done}")
        partition: dict[str, Any] = {
            "classes": federation.class_names(0),
            "counts": federation.class_counts(0).tolist(),
        }
        partition |= {"clients": names} if (names := federation.client_names) else {}
        if done:
            self._check_unchanged(summary, partition["counts"])
            self._check_init()
            self._check_code(summary, done)
            self._check_schedule(done)
            if not self.already_complete:
                self._check_resume(path, kept[-1])
        if self.already_complete:
            return
        migrate_state_folder(path / record.STATE_FOLDER)
        # Before any write, so that a checkpoint which cannot be used leaves the run as it was.
        self._start(self._checkpoint)
        for line in kept:
            self._totals.add(line)
        for file in filter(is_partial, path.iterdir()):
            file.unlink()
        write_text(path / record.CONFIG_FILE, dump_config(self._config.model_copy(update={"arm": []})))
        self._write_summary("running")
        write_text(path / record.PARTITION_FILE, to_json(partition))
        write_text(path / DESCRIPTION_FILE, self._experiment.description.to_json())
        write_text(path / record.METRICS_FILE, "".join(map(to_json, kept)))
        if self._config.output.tensorboard:
            self._loggers.append(TensorBoardLog(path / "tensorboard", first_round=done + 1))
        if self._config.output.wandb:
            self._loggers.append(WandbLog(path, self._config, first_round=done + 1))

    def _check_unchanged(self, summary: dict[str, Any], counts: Any) -> None:
        """The model's code, and NumPy's draws from one release to the next, can change under the same settings."""
        before, now = summary.get("parameters"), self._facts["parameters"]
        if before not in (None, now):
            raise InputError(f"cannot resume {self.path}: the model had {before:,} parameters and now has {now:,}")
        if "first_weights" in summary:
            # The run goes on from its checkpoint, whatever the model's code draws now.
            self._facts["first_weights"] = summary["first_weights"]
        file = self.path / record.PARTITION_FILE
        if file.exists() and record.read_json(file).get("counts") != counts:
            raise InputError(f"cannot resume {self.path}: the partition has changed since the run began")

    def _check_init(self) -> None:
        """The checkpoint holds the first weights, so a file that was written again since need not stop the run."""
        path, config, saved = self.path, self._config, load_config(self.path / record.CONFIG_FILE)
        if has_same_init(path, saved, config, self._facts.get("init_fingerprint")):
            return
        if not names_same_init(path, saved, config):
            raise InputError(
                f"cannot resume {path}: model.init was {saved.model.init!r} and is now {config.model.init!r}, "
                "which is not known to hold the same weights"
            )
        warnings.warn(
            f"model.init: {config.model.init} has changed since {path} began, and the run keeps the earlier weights; "
            "start a new run to use the new ones",
            stacklevel=1,
        )
        self._facts["init_fingerprint"] = recorded_init(path, saved)

    def _check_code(self, summary: dict[str, Any], done: int) -> None:
        """Rounds of two versions of a method must not pass for one run, unless the user is told and it is recorded."""
        plugins, edits = self._experiment.plugins, summary.get("code_changes", [])
        if plugins and "plugins" not in summary:
            warnings.warn(
                f"{self.path} has no record of its code, so an edit to {', '.join(plugins)} would go unnoticed",
                stacklevel=1,
            )
        elif changed := changed_plugins(summary.get("plugins", {}), plugins):
            # Mending the code is what a failed run asks for.
            if not self._allow_changed_code and summary.get("status") != "failed":
                raise InputError(
                    f"cannot resume {self.path}: the code of {changed} has changed since it ran. "
                    "Start a new run, or add --allow-changed-code if the edit changes no result"
                )
            warnings.warn(f"the code of {changed} has changed; rounds up to {done} are from before that", stacklevel=1)
            edits = [*edits, {"after_round": done, "modules": changed}]
        if edits := [edit for edit in edits if edit["after_round"] <= done]:
            self._facts["code_changes"] = edits

    def _check_schedule(self, done: int) -> None:
        """An extended run must equal one that was that long from the start."""
        client, was, now = self._config.client, load_config(self.path / record.CONFIG_FILE).rounds, self._config.rounds
        before, after = Schedule(client, was), Schedule(client, now)
        if was != now and any(before(number) != after(number) for number in range(1, done + 1)):
            raise InputError(
                f"cannot extend {self.path}: client.schedule = {client.schedule!r} was spread over {was} rounds, "
                f"and over {now} it would have given the finished ones other rates"
            )

    def _with_resume_point(self, error: OSError) -> RunError:
        """`error`, such as a full disk, with what a resume would start from."""
        if self.already_complete:
            return RunError(f"{error}. The run in {self.path} is complete")
        if self._checkpoint_round:
            return RunError(f"{error}. The checkpoint of round {self._checkpoint_round} in {self.path} is whole")
        return RunError(f"{error}. No checkpoint was written to {self.path}, so a resume starts from round 1")

    def _end(self, error: BaseException | None) -> None:
        """Record how the run ended: in the summary, the report, and last the loggers, which hear of any failure."""
        status = _status(error)
        # The disk may be what failed, and the first error is the one to tell.
        with suppress(OSError, RunError) if error else nullcontext(), ExitStack() as loggers:
            for logger in self._loggers:
                loggers.push(partial(self._close_logger, logger, status))
            if status == "interrupted":
                self._write_summary(status)
            else:
                self._close(status, explain(error) if error else None)

    def _close_logger(self, logger: TensorBoardLog | WandbLog, status: str, kind: Any, error: Any, trace: Any) -> None:
        status = _status(error) if error and status == "completed" else status
        logger.close(
            {"status": status} | {key: one for key, one in self._totals.figures().items() if key.endswith("_last5")}
        )

    def _write_summary(self, status: str, error: str | None = None) -> None:
        if not self.already_complete:
            summary = {"format": record.FORMAT, "status": status, "error": error} | self._totals.figures() | self._facts
            write_text(self.path / record.SUMMARY_FILE, to_json(summary, indent=2))

    def _close(self, status: str, error: str | None = None) -> None:
        report = self.path / record.REPORT_FILE
        if not self.already_complete:
            # An extended run must not keep its shorter self's report if it is killed before the new one is written.
            report.unlink(missing_ok=True)
        self._write_summary(status, error)
        if self._config.output.report and not report.exists():
            from fedalign.report import write_run_report

            write_run_report([record.load_run(self.path)], report)
