"""Read a run folder. docs/run-folder.md defines its files."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedalign.config import Config, load_config
from fedalign.errors import InputError
from fedalign.runs.metrics import by_path, main_score
from fedalign.runs.migrations.metrics import migrated_metrics, migrated_summary
from fedalign.runs.migrations.settings import as_recorded
from fedalign.util.imports import require

FORMAT = 3
CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
PARTITION_FILE = "partition.json"
MODEL_FILE = "model.safetensors"
BEST_FILE = "best.safetensors"
EMA_FILE = "ema.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
REPORT_FILE = "report.html"
STATE_FOLDER = "state"
PLOTS_FOLDER = "plots"


@dataclass(frozen=True)
class RunRecord:
    """What a run folder records.

    Attributes:
        path: The folder.
        config: The run's config, from `config.toml`.
        metrics: A dict for each line of `metrics.jsonl`.
        summary: The contents of `summary.json`.
    """

    path: Path
    config: Config = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)

    @property
    def model_path(self) -> Path:
        """The path of the run's `model.safetensors`, whether or not it has been written."""
        return self.path / MODEL_FILE

    @property
    def best(self) -> dict[str, Any] | None:
        """The line of metrics of `best.safetensors`: the round with the best validation score. None without one."""
        return next((line for line in self.metrics if line["round"] == self.summary.get("best_round")), None)

    def frame(self) -> Any:
        """The metrics as a pandas frame, with a row for each round. Nested keys are joined by dots.

        Its `attrs["labels"]` has the name that reports give to each column.
        """
        require("pandas", "frame()")
        import pandas

        frame = pandas.json_normalize(self.metrics)
        known = by_path(self.config)
        frame.attrs["labels"] = {path: known[path].label for path in frame if path in known}
        return frame

    def partition(self) -> dict[str, Any]:
        """Read the first task's partition: `classes` (names) and `counts` (a row per client, a column per class)."""
        if self.config.privacy.hides_clients:
            raise InputError(f"{self.path} is private, so it keeps no partition; privacy.public_data = true keeps one")
        return read_json(self.path / PARTITION_FILE)


def read_run(path: str | os.PathLike[str]) -> RunRecord:
    """Read the run folder at `path`. Raises InputError if it is not one, or has a later format."""
    folder = Path(path).expanduser()
    if not (folder / SUMMARY_FILE).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SUMMARY_FILE}")
    summary = read_json(folder / SUMMARY_FILE)
    check_format(summary.get("format"), folder)
    if "own_app" in summary:
        return RunRecord(folder, load_config(summary["settings"]), read_metrics(folder / METRICS_FILE), summary)
    config, lines = saved_config(folder), migrated_metrics(read_metrics(folder / METRICS_FILE), folder)
    if summary["format"] != FORMAT:
        summary = migrated_summary(summary, lines, main_score(config).name)
    return RunRecord(folder, config, lines, summary)


def saved_config(folder: Path) -> Config:
    """The config of the run in `folder`, as a record of what that run did."""
    return load_config(folder / CONFIG_FILE, as_recorded(folder))


def is_complete(folder: Path, summary: dict[str, Any], rounds: int) -> bool:
    """Whether the run in `folder`, with this `summary`, has nothing left to train when it is asked for `rounds`."""
    # A run whose patience ran out has finished the rounds that it was given.
    finished = saved_config(folder).rounds if summary.get("stopped_by") == "patience" else summary.get("rounds")
    return (summary.get("status"), finished) == ("completed", rounds)


def check_format(version: Any, path: Path) -> None:
    """Refuse the folder or file at `path` if a later fedalign wrote it."""
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version!r}, and this fedalign reads up to {FORMAT}; upgrade fedalign")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in the file at `path`. Raises InputError if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of the `metrics.jsonl` at `path`; none if it does not exist."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    metrics = []
    for number, line in enumerate(lines, start=1):
        try:
            metrics += [json.loads(line)] if line.strip() else []
        except ValueError:
            # A killed run may leave its last line unfinished.
            if number < len(lines):
                raise InputError(f"{path}: line {number} is not JSON") from None
    return metrics
