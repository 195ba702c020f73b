"""Checkpoints of formats 1 and 2, which kept SCAFFOLD's and FedDyn's state under the name `correction`."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from fedalign.config import load_config
from fedalign.runs.migrations.settings import CORRECTIONS

_OLD_NAME = "correction"


def migrated_parts(parts: dict[str, dict[str, Tensor]], folder: Path) -> dict[str, dict[str, Tensor]]:
    """The `parts` of the checkpoint of the run in `folder`, under today's names."""
    migrated = {}
    for key, tensors in parts.items():
        owner, _, rest = key.partition("/")
        name = _new_name(folder) if owner == _OLD_NAME else owner
        if rest == "files" and "checksums" not in tensors:
            state = folder / "state" / (owner if (folder / "state" / owner).is_dir() else name)
            tensors = tensors | {"checksums": _checksums(state, tensors)}
        migrated[name + key.removeprefix(owner)] = tensors
    return migrated


def migrate_state_folder(state: Path) -> None:
    """Rename the clients' files in a run's `state` folder to match. The run must be locked."""
    if (state / _OLD_NAME).is_dir():
        (state / _OLD_NAME).rename(state / _new_name(state.parent))


def _checksums(state: Path, index: dict[str, Tensor]) -> Tensor:
    """Release fd8f702 kept no checksums of the clients' files, so the files are taken as they are."""
    entries = zip(index["clients"].tolist(), index["versions"].tolist(), strict=True)
    files = [state / f"{client}-{version}.safetensors" for client, version in entries]
    return torch.tensor([zlib.crc32(file.read_bytes()) if file.is_file() else 0 for file in files])


def _new_name(folder: Path) -> str:
    methods = load_config(folder).methods
    return next(f"local.{index}" for index, name in enumerate(methods) if name in CORRECTIONS.values())
