"""A state that stays on the disk, so that many models can be merged in the memory of a few."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedalign.errors import InputError


class StoredState(Mapping[str, Tensor]):
    """The tensors of a safetensors file, each read when it is asked for. `dict(state)` reads them all.

    Args:
        path: The file, which is never changed.
        device: Where a tensor is put once it is read.
    """

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        self._path, self._device = Path(path).expanduser().absolute(), device
        try:
            with safe_open(self._path, "pt") as file:
                self._held: dict[str, Tensor | None] = dict.fromkeys(file.keys())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read as a safetensors file: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        if (held := self._held[name]) is not None:
            return held
        # Opened for each tensor, since what was read through an open file would stay in the process's memory.
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name).to(self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __or__(self, tensors: Mapping[str, Tensor]) -> "StoredState":
        """As for a dict: this state with `tensors` in place of its own."""
        changed = copy.copy(self)
        changed._held = self._held | dict(tensors)
        return changed
