"""Mirror a run's metrics to TensorBoard and to Weights & Biases.

Both open at the first round's end: they start threads, and by then the workers have forked.
"""

import os
import uuid
from pathlib import Path
from typing import Any

from fedalign.config import Config
from fedalign.errors import RunError
from fedalign.runs.metrics import by_path, numbers
from fedalign.util.files import write_text

# W&B shows any other code than 0 as a failure, and gives Ctrl-C 255 itself.
_EXIT_CODES = {"completed": 0, "interrupted": 255}


class TensorBoardLog:
    """A scalar for each number in a line of metrics, described by its label and by which direction is better.

    A private run's scalars have no time, since the length of a round tells the size of its cohort.
    """

    def __init__(self, folder: Path, config: Config, first_round: int) -> None:
        self._folder, self._first_round, self._metrics = folder, first_round, by_path(config)
        self._is_timed = not config.privacy.hides_clients
        self._writer: Any = None

    def add(self, line: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter, summary

        # Purging hides what a killed run logged past its checkpoint.
        self._writer = self._writer or SummaryWriter(str(self._folder), purge_step=self._first_round)
        for tag, value in numbers(line):
            scalar = summary.scalar(tag, value)
            if metric := self._metrics.get(tag.replace("/", ".")):
                direction = f" {metric.better.capitalize()} is better." if metric.better else ""
                scalar.value[0].metadata.summary_description = f"{metric.label}.{direction}"
            self._writer.file_writer.add_summary(scalar, line["round"], walltime=None if self._is_timed else 0)

    def close(self, outcome: dict[str, Any] | None = None) -> None:
        if self._writer is not None:
            self._writer.close()


class WandbLog:
    """One W&B run for a run folder, which a resume carries on. W&B's own variables override every default here."""

    def __init__(self, folder: Path, config: Config, first_round: int) -> None:
        self._folder, self._config, self._first_round = folder, config, first_round
        self._run: Any = None
        self._was_opened = False

    def add(self, line: dict[str, Any]) -> None:
        self._run = self._run or self._open()
        self._run.log({"round": line["round"], **dict(numbers(line))})

    def close(self, outcome: dict[str, Any] | None = None) -> None:
        """End the W&B run as the `outcome` says, which holds the `status` and the closing means."""
        outcome = outcome or {"status": "completed"}
        # A run that fails in its first round must show too, and a resumed one must not keep its earlier state.
        if not self._was_opened and outcome["status"] != "interrupted":
            self._run = self._open()
        if self._run is not None:
            self._run.summary.update(outcome)
            self._run.finish(_EXIT_CODES.get(outcome["status"], 1))

    def _open(self) -> Any:
        self._was_opened = True
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        def variable(name: str, default: object) -> Any:
            # W&B reads its variables once in a process, and an argument would win over them.
            return os.environ.get(f"WANDB_{name}") or default

        file = self._folder / "wandb" / "run-id"
        is_resumed = self._first_round > 1 and file.exists()
        run_id = variable("RUN_ID", file.read_text().strip() if is_resumed else uuid.uuid4().hex[:12])
        file.parent.mkdir(exist_ok=True)
        write_text(file, run_id)
        try:
            run = wandb.init(
                project=variable("PROJECT", "fedalign"),
                name=variable("NAME", self._folder.resolve().name),
                id=run_id,
                resume=variable("RESUME", "allow"),
                reinit="create_new",
                dir=variable("DIR", self._folder),
                config=self._config.model_dump(mode="json", exclude_none=True, exclude={"arm"}),
                settings=wandb.Settings(console=variable("CONSOLE", "off"), silent=variable("SILENT", True)),
            )
        except wandb.Error as error:
            raise RunError(f"output.wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from None
        except ValueError as error:
            raise RunError(f"output.wandb: one of the WANDB_ variables is wrong: {error}") from None
        # A resume goes back to its checkpoint, which W&B's own step cannot.
        run.define_metric("*", step_metric="round")
        return run
