"""Checkpoints of formats 1 and 2, which kept SCAFFOLD's and FedDyn's state under the name `correction`."""

from pathlib import Path

from torch import Tensor

from fedalign.config import load_config
from fedalign.runs.migrations.settings import CORRECTIONS

_OLD_NAME = "correction"


def migrated_parts(parts: dict[str, dict[str, Tensor]], folder: Path) -> dict[str, dict[str, Tensor]]:
    """The `parts` of the checkpoint of the run in `folder`, under today's names."""
    return {
        _new_name(folder) + key.removeprefix(_OLD_NAME) if key.startswith(f"{_OLD_NAME}/") else key: tensors
        for key, tensors in parts.items()
    }


def migrate_state_folder(state: Path) -> None:
    """Rename the clients' files in a run's `state` folder to match. The run must be locked."""
    if (state / _OLD_NAME).is_dir():
        (state / _OLD_NAME).rename(state / _new_name(state.parent))


def _new_name(folder: Path) -> str:
    methods = load_config(folder).methods
    return next(f"local.{index}" for index, name in enumerate(methods) if name in CORRECTIONS.values())
