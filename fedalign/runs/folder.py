"""Write a run folder so that a kill at any moment leaves it resumable."""

import os
import platform
import time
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

from fedalign.config import Config, dump_config
from fedalign.data.description import DESCRIPTION_FILE, Description
from fedalign.errors import DivergedError, InputError, RunError, explain
from fedalign.models.backbone import Backbone
from fedalign.runs import record
from fedalign.runs.best import BestRound
from fedalign.runs.checkpoint import Checkpoint, read_checkpoint, write_tensors
from fedalign.runs.experiment import Experiment
from fedalign.runs.identity import WEIGHT_FACTS, Fingerprints, check_same_run, recorded_facts
from fedalign.runs.loggers import TensorBoardLog, WandbLog
from fedalign.runs.metrics import main_score, scores_of
from fedalign.runs.migrations.checkpoints import migrate_state_folder
from fedalign.runs.migrations.metrics import beside_new_metrics, migrated_metrics
from fedalign.runs.model_files import damaged_files, file_digest
from fedalign.runs.resuming import LOCK_FILE, check_folder, has_rounds, is_partial
from fedalign.runs.summary import Totals, to_json
from fedalign.training import hardware
from fedalign.training.schedules import Schedule
from fedalign.util.files import write_text
from fedalign.util.secrets import redacted
from fedalign.util.version import VERSION

# A killed run's workers may hold the lock for a moment longer.
_LOCK_SECONDS = 2
# They tell of the clients' data, so a private run keeps them in its checkpoint and not in its summary.
_PRIVATE_FACTS = ("data_fingerprint", "plugins", "plugin_inputs", "test_examples", "first_round_at")
_MODEL_FACTS = ("model_round", "model_digests", "extends_round", "best_round")


def mark_stopped(path: Path, status: str, error: str | None = None) -> None:
    """Correct the summary of a run whose process was ended from outside."""
    with suppress(InputError, OSError, Timeout), FileLock(path / LOCK_FILE, timeout=_LOCK_SECONDS):
        summary = record.read_json(path / record.SUMMARY_FILE)
        if summary.get("status") == "running":
            summary |= {"status": status, "error": _shareable(error, record.saved_config(path))}
            write_text(path / record.SUMMARY_FILE, to_json(summary, indent=2))


def _shareable(error: str | None, config: Config) -> str | None:
    """`error` as a summary may hold it."""
    if error and config.privacy.hides_clients:
        return "hidden, since it may quote a client's data"
    return error and redacted(error)


def versions() -> dict[str, str]:
    """The releases of fedalign, Python and the main libraries."""
    libraries = {package: version(package) for package in ("torch", "flwr", "numpy")}
    return {"fedalign": VERSION, "python": platform.python_version()} | libraries


def status_after(error: BaseException | None) -> str:
    """The status of a run that ended with `error`."""
    if error is None:
        return "completed"
    if isinstance(error, DivergedError):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "interrupted"


class RunFolder:
    """A run's folder, locked while it is open. Leaving it records how the run ended, and writes the report.

    Args:
        parameters: The size of the model.
        backbone: The frozen weights, which a checkpoint leaves out.
        start: Takes up the checkpoint to carry on from, or None for a new run.
        check_resume: Given the folder and its last line of metrics, refuses a run that must not go on.
        write_report: Writes the report of the folder that it is given.

    Attributes:
        already_complete: The folder holds the finished run, so nothing is trained.
        best: The best of the rounds that the folder holds.
    """

    def __init__(
        self,
        path: Path,
        experiment: Experiment,
        fingerprints: Fingerprints,
        *,
        parameters: int,
        backbone: Backbone,
        resume: bool,
        allow_changed_code: bool,
        start: Callable[[Checkpoint | None], None],
        check_resume: Callable[[Path, dict[str, Any]], None],
        write_report: Callable[[Path], None],
    ) -> None:
        self.path, self.already_complete = path, False
        self._experiment, self._config, self._fingerprints = experiment, experiment.config, fingerprints
        self._backbone, self._resume, self._allow_changed_code = backbone, resume, allow_changed_code
        self._start, self._check_resume, self._write_report = start, check_resume, write_report
        self._lock = FileLock(path / LOCK_FILE, timeout=_LOCK_SECONDS)
        self._totals = Totals(main_score(self._config).name, [one.name for one in scores_of(self._config)])
        self.best = BestRound(self._config)
        self._loggers: list[TensorBoardLog | WandbLog] = []
        self._facts: dict[str, Any] = {
            "parameters": parameters,
            "test_examples": experiment.federation.size("test", 0),
            **fingerprints.facts(self._config),
            "versions": versions(),
            "kernels": experiment.entries["kernels"],
            # The clients' replies tell the device.
            "hardware": hardware.describe(torch.device("cpu")) | {"device": None},
        }

    def __enter__(self) -> Self:
        check_folder(self.path, self._config, resume=self._resume)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another process is writing {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        try:
            # Another process may have written the folder before this one got the lock.
            check_folder(self.path, self._config, resume=self._resume)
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

    def begin_training(self) -> None:
        """Note the time at which start-up ended."""
        self._facts["first_round_at"] = time.time()

    def note(self, facts: dict[str, Any]) -> None:
        """Add `facts` to the summary."""
        self._facts |= facts

    def note_hardware(self, figures: dict[str, Any]) -> None:
        """Add what the clients report of their hardware to the summary."""
        self._facts["hardware"] |= figures
        # The server may lack the GPU that its clients have.
        if "cpu" not in figures.get("device", "cpu"):
            self._facts["kernels"] = "pytorch"

    def log(self, line: dict[str, Any]) -> None:
        """Record a round's metrics."""
        with (self.path / record.METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(to_json(line))
        self._totals.add(line)
        self.best.add(line)
        for logger in self._loggers:
            logger.add(line)

    def save(self, checkpoint: Checkpoint, model: dict[str, Tensor], *, is_last: bool) -> None:
        """Write the `checkpoint` and, if it is due, the `model` that the round's metrics describe."""
        scored = self._backbone.without(model)
        if is_last and not _are_equal(scored, checkpoint.parts["model"]):
            # A reset followed the scoring, and the checkpoint must be able to restore the final model.
            checkpoint = Checkpoint(checkpoint.round, checkpoint.parts | {"scored": scored})
        if self.best.model:
            checkpoint = Checkpoint(checkpoint.round, checkpoint.parts | {"best": self.best.model})
        # The checkpoint vouches for the metrics up to its round.
        with (self.path / record.METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())
        checkpoint.write(self.path / record.CHECKPOINT_FILE, self._private_facts())
        self._facts["checkpoint_round"] = checkpoint.round
        # A backbone is too large to write often, and a finished model stays until its extension finishes too.
        if is_last or not (self._backbone.tensors or "extends_round" in self._facts):
            self._write_model(checkpoint, scored)
        self._write_summary("running")

    def save_client(self, client: int, state: dict[str, Tensor], *, first: bool, backbone: str = "") -> None:
        """Write a client's model. `backbone` is the digest of the frozen weights that `state` leaves out, if any."""
        folder = self.path / "clients"
        folder.mkdir(exist_ok=True)
        # An extended run's last round may have other clients than its old one.
        for stale in [*folder.glob("client-*.safetensors"), *filter(is_partial, folder.iterdir())] if first else []:
            stale.unlink()
        write_tensors(folder / f"client-{client}.safetensors", state, {"backbone": backbone} if backbone else None)

    def _open(self) -> None:
        """Check what the folder holds, start the server from it, and write the files of a run that is under way."""
        path, config = self.path, self._config
        summary = recorded_facts(path) if (path / record.SUMMARY_FILE).exists() else {}
        self.already_complete = record.is_complete(path, summary, config.rounds)
        checkpoint = None if self.already_complete else self._read_checkpoint(summary)
        done = summary["rounds"] if self.already_complete else checkpoint.round if checkpoint else 0
        kept = migrated_metrics(record.read_metrics(path / record.METRICS_FILE)[:done], path)
        if [line.get("round") for line in kept] != list(range(1, done + 1)):
            raise InputError(f"cannot resume {path}: {record.METRICS_FILE} lacks rounds up to {done}")
        if done:
            self._check_unchanged(summary, done)
            self._check_schedule(done)
        for line in kept:
            self.best.add(line)
        if self.already_complete:
            self._restore_finished_model(kept[-1])
            return
        migrate_state_folder(path / record.STATE_FOLDER)
        # Before any write, so that a checkpoint which cannot be used leaves the run as it was.
        self._start(checkpoint)
        self.best.model = checkpoint.parts.get("best") if checkpoint else None
        if done:
            self._check_resume(path, kept[-1])
        for line in kept:
            self._totals.add(line)
        for file in filter(is_partial, path.iterdir()):
            file.unlink()
        if (path / record.METRICS_FILE).exists():
            # Before the config, which tells how these lines are to be read.
            write_text(path / record.METRICS_FILE, "".join(map(to_json, beside_new_metrics(kept, path))))
        write_text(path / record.CONFIG_FILE, dump_config(config.model_copy(update={"arm": []})))
        self._write_summary("running")
        (path / record.METRICS_FILE).touch()
        if config.privacy.hides_clients:
            (path / record.STATE_FOLDER).mkdir(0o700, exist_ok=True)
        else:
            write_text(path / record.PARTITION_FILE, to_json(self._partition()))
        if not (path / record.MODEL_FILE).exists() or not (path / DESCRIPTION_FILE).exists():
            self._write_description(max(done, 1))
        if checkpoint and (done == config.rounds or self.best.is_out_of_patience):
            # The run stopped after its last checkpoint, perhaps before it wrote the model.
            self._write_model(checkpoint, checkpoint.parts.get("scored", checkpoint.parts["model"]))
        if config.output.tensorboard:
            self._loggers.append(TensorBoardLog(path / "tensorboard", config, first_round=done + 1))
        if config.output.wandb:
            self._loggers.append(WandbLog(path, config, first_round=done + 1))

    def _read_checkpoint(self, summary: dict[str, Any]) -> Checkpoint | None:
        """The checkpoint to carry on from, or None if the run has not written one yet."""
        file = self.path / record.CHECKPOINT_FILE
        if file.exists():
            checkpoint = read_checkpoint(file)
            self._facts["checkpoint_round"] = checkpoint.round
            return checkpoint
        if summary.get("status") == "completed" or "checkpoint_round" in summary or has_rounds(self.path):
            raise InputError(
                f"cannot carry {self.path} on: its {file.name} is missing. Restore that file, or train from round 1 "
                "in another folder, with --out"
            )
        return None

    def _check_unchanged(self, summary: dict[str, Any], done: int) -> None:
        """Refuse a run whose inputs have changed, and take over what its `summary` says of its `done` rounds."""
        path, facts = self.path, self._facts
        before, now = summary.get("parameters"), facts["parameters"]
        if before not in (None, now):
            raise InputError(f"cannot resume {path}: the model had {before:,} parameters and now has {now:,}")
        allowed = check_same_run(path, self._config, self._fingerprints, allow_changed_code=self._allow_changed_code)
        # NumPy's draws can change between its releases.
        file = path / record.PARTITION_FILE
        if file.exists() and record.read_json(file).get("counts") != self._partition()["counts"]:
            raise InputError(f"cannot resume {path}: the partition has changed since the run began")
        edits = [edit for edit in summary.get("code_changes", []) if edit["after_round"] <= done]
        if edits := edits + [{"after_round": done, "modules": change} for change in allowed]:
            facts["code_changes"] = edits
        # The run goes on from its checkpoint, so these stay as they were when it began.
        for key in (*WEIGHT_FACTS, *_MODEL_FACTS):
            facts.pop(key, None)
            if summary.get(key):
                facts[key] = summary[key]
        if "plugin_inputs" in summary and not allowed:
            facts["plugin_inputs"] = summary["plugin_inputs"]
        if summary.get("status") == "completed":
            facts["extends_round"] = facts["model_round"] = done
        if "extends_round" in facts and not self.already_complete and damaged_files(path, summary):
            del facts["extends_round"]

    def _check_schedule(self, done: int) -> None:
        """Refuse an extension that would differ from a run that was that long from the start."""
        client, was, now = self._config.client, record.saved_config(self.path).rounds, self._config.rounds
        before, after = Schedule(client, was), Schedule(client, now)
        if was != now and any(before(number) != after(number) for number in range(1, done + 1)):
            raise InputError(
                f"cannot extend {self.path}: client.schedule = {client.schedule!r} was spread over {was} rounds, "
                f"and over {now} it would have given the finished ones other rates"
            )

    def _partition(self) -> dict[str, Any]:
        federation = self._experiment.federation
        partition = {"classes": federation.group_names(0), "counts": federation.class_counts(0).tolist()}
        return partition | ({"clients": names} if (names := federation.client_names) else {})

    def _write_description(self, round_number: int) -> None:
        """Write `model.json` for the model of that round, since a stream's classes change from task to task."""
        text = Description.of(self._experiment.federation, round_number).to_json()
        file = self.path / DESCRIPTION_FILE
        if not file.is_file() or file.read_bytes() != text.encode():
            write_text(file, text)

    def _write_model(self, checkpoint: Checkpoint, scored: dict[str, Tensor]) -> None:
        """Write the model files of the round of `checkpoint`, and note their digests for the summary."""
        states = {record.MODEL_FILE: scored}
        if "ema" in checkpoint.parts:
            states[record.EMA_FILE] = checkpoint.parts["ema"]
        self.best.model = checkpoint.parts.get("best")
        if best := self.best.result(states.get(record.EMA_FILE, scored)):
            self._facts["best_round"], states[record.BEST_FILE] = best
        elif self._facts.pop("best_round", None):
            (self.path / record.BEST_FILE).unlink(missing_ok=True)
        for name, state in states.items():
            write_tensors(self.path / name, self._backbone.tensors | state)
        self._write_description(checkpoint.round)
        digests = {name: file_digest(self.path / name) for name in (*states, DESCRIPTION_FILE)}
        self._facts |= {"model_round": checkpoint.round, "model_digests": digests}
        self._facts.pop("extends_round", None)

    def _restore_finished_model(self, last_line: dict[str, Any]) -> None:
        """Write a finished run's missing or damaged model files again, if it still has its checkpoint."""
        path, summary = self.path, record.read_json(self.path / record.SUMMARY_FILE)
        if not (path / record.CHECKPOINT_FILE).exists() or not (damaged := damaged_files(path, summary)):
            return
        checkpoint = read_checkpoint(path / record.CHECKPOINT_FILE).without_backbone(self._backbone)
        lacks_scored = "reset" in last_line and "checkpoint_round" not in summary
        if checkpoint.round != last_line["round"] or lacks_scored:
            raise InputError(f"cannot restore {path / damaged[0]}: the checkpoint does not hold the final model")
        for file in (path / name for name in damaged if (path / name).exists()):
            # It may be a file that the user put there.
            file.replace(file.with_name(f"{file.name}.{file_digest(file) or 'unreadable'}.damaged"))
        self._write_model(checkpoint, checkpoint.parts.get("scored", checkpoint.parts["model"]))
        summary |= {key: self._facts[key] for key in ("model_round", "model_digests")}
        write_text(path / record.SUMMARY_FILE, to_json(summary, indent=2))

    def _private_facts(self) -> dict[str, Any]:
        hidden = _PRIVATE_FACTS if self._config.privacy.hides_clients else ()
        return {key: value for key, value in self._facts.items() if key in hidden}

    def _with_resume_point(self, error: OSError) -> RunError:
        """`error`, such as a full disk, with what a resume would start from."""
        if self.already_complete:
            return RunError(f"{error}. The run in {self.path} is complete")
        if saved := self._facts.get("checkpoint_round"):
            return RunError(f"{error}. The checkpoint of round {saved} in {self.path} is whole")
        return RunError(f"{error}. No checkpoint was written to {self.path}, so a resume starts from round 1")

    def _end(self, error: BaseException | None) -> None:
        """Record how the run ended: in the summary, the report, and last the loggers, which hear of any failure."""
        status = status_after(error)
        # The disk may be what failed, and a second error must not hide the first.
        with suppress(OSError, RunError) if error else nullcontext(), ExitStack() as loggers:
            for logger in self._loggers:
                loggers.push(partial(self._close_logger, logger, status))
            if status == "interrupted":
                self._write_summary(status)
            else:
                self._close(status, explain(error) if error else None)

    def _close_logger(self, logger: TensorBoardLog | WandbLog, status: str, kind: Any, error: Any, trace: Any) -> None:
        status = status_after(error) if error and status == "completed" else status
        logger.close({"status": status} | self._totals.means())

    def _write_summary(self, status: str, error: str | None = None) -> None:
        if self.already_complete:
            return
        summary: dict[str, Any] = {"format": record.FORMAT, "status": status, "error": _shareable(error, self._config)}
        summary |= self._totals.figures() | self._facts
        if status == "completed" and summary["rounds"] < self._config.rounds:
            summary["stopped_by"] = "patience" if self.best.is_out_of_patience else "on_round"
        if self._config.privacy.hides_clients:
            summary = {key: value for key, value in summary.items() if key not in (*_PRIVATE_FACTS, "seconds")}
        write_text(self.path / record.SUMMARY_FILE, to_json(summary, indent=2))

    def _close(self, status: str, error: str | None = None) -> None:
        report = self.path / record.REPORT_FILE
        if not self.already_complete:
            # The report of the shorter run must not outlive an extension that is killed here.
            report.unlink(missing_ok=True)
        self._write_summary(status, error)
        if self._config.output.report and not report.exists():
            self._write_report(self.path)


def _are_equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(one.cpu(), second[name].cpu()) for name, one in first.items()
    )
