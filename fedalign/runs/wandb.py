"""Mirror the metrics' numbers to Weights & Biases."""

import os
import uuid
from pathlib import Path
from typing import Any

from fedalign.config import Config
from fedalign.errors import RunError
from fedalign.files import write_text
from fedalign.runs.tensorboard import numbers


class WandbLog:
    """One W&B run for a run folder, which a resume carries on. W&B's own variables choose the project and the mode."""

    def __init__(self, folder: Path, config: Config, first_round: int) -> None:
        self._folder, self._config, self._first_round = folder, config, first_round
        self._run: Any = None

    def add(self, line: dict[str, Any]) -> None:
        # Opened late: it starts threads, and by now the workers have forked.
        self._run = self._run or self._open()
        self._run.log({"round": line["round"], **dict(numbers(line))})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        file = self._folder / "wandb" / "run-id"
        if self._first_round == 1 or not file.exists():
            file.parent.mkdir(exist_ok=True)
            write_text(file, uuid.uuid4().hex[:12])
        try:
            run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "fedalign"),
                name=os.environ.get("WANDB_NAME", self._folder.resolve().name),
                id=file.read_text().strip(),
                resume="allow",
                reinit="create_new",
                dir=self._folder,
                config=self._config.model_dump(mode="json", exclude_none=True, exclude={"arm"}),
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise RunError(f"output.wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from None
        # A resume goes back to its checkpoint, which W&B's own step cannot.
        run.define_metric("*", step_metric="round")
        return run
