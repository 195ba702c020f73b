"""What the server keeps between rounds. Clients' state is in memory within a budget, and past it in a file each."""

import os
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from fedalign.clients.messages import State
from fedalign.errors import RunError

INDEX = "files"
"""The part of a checkpoint that says which file holds each client's state, and that file's checksum."""


class ClientStore(MutableMapping[str, State]):
    """Sets of tensors by owner. An owner that is a number is a client, whose set must be assigned again after an edit.

    A file that the last checkpoint names stays as it is until the next checkpoint is whole. So a checkpoint writes no
    client's state again, and a kill at any moment loses nothing that it needs.
    """

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._budget = 0.0
        self._held: dict[str, State] = {}
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._files: dict[str, int] = {}
        self._checksums: dict[str, int] = {}
        self._checkpointed: dict[str, int] = {}

    def __getitem__(self, owner: str) -> State:
        if owner not in self._files:
            return self._held[owner]
        file = self._file(owner, self._files[owner])
        try:
            return load(file.read_bytes())
        except (SafetensorError, FileNotFoundError):
            raise _unusable(file, "missing or damaged") from None

    def __setitem__(self, owner: str, state: State) -> None:
        if owner.isdecimal() and self._files:
            return self._write(owner, state)
        self._held[owner] = state
        if owner.isdecimal():
            size = sum(tensor.nbytes for tensor in state.values())
            self._size, self._sizes[owner] = self._size + size - self._sizes.get(owner, 0), size
            if self._folder and self._size > self._budget:
                for client in list(self._sizes):
                    self._write(client, self._held.pop(client))
                self._size, self._sizes = 0, {}

    def __delitem__(self, owner: str) -> None:
        if owner not in self._files:
            del self._held[owner]
            self._size -= self._sizes.pop(owner, 0)
        elif (version := self._files.pop(owner)) != self._checkpointed.get(owner):
            self._file(owner, version).unlink()

    def __contains__(self, owner: object) -> bool:
        return owner in self._held or owner in self._files

    def __iter__(self) -> Iterator[str]:
        return iter([*self._held, *self._files])

    def __len__(self) -> int:
        return len(self._held) + len(self._files)

    def spill_to(self, folder: Path, budget: float) -> None:
        """Move all clients' state to `folder` once it is over `budget` bytes. Without this it stays in memory."""
        self._folder, self._budget = folder, budget

    @property
    def in_memory(self) -> dict[str, State]:
        return dict(self._held)

    def checkpoint(self) -> dict[str, State]:
        """Return the parts to save, after syncing the files that they name to the disk."""
        for client, version in self._files.items() - self._checkpointed.items():
            with self._file(client, version).open("rb+") as file:
                os.fsync(file.fileno())
        index = {
            "clients": torch.tensor(list(map(int, self._files))),
            "versions": torch.tensor([*self._files.values()]),
            "checksums": torch.tensor([self._checksums[client] for client in self._files]),
        }
        return self._held | ({INDEX: index} if self._files else {})

    def checkpoint_written(self) -> None:
        """Remove the files that only the previous checkpoint needed."""
        for client, version in self._checkpointed.items() - self._files.items():
            self._file(client, version).unlink(missing_ok=True)
        self._checkpointed = dict(self._files)

    def restore(self, parts: Mapping[str, State]) -> None:
        """Load what `checkpoint` gave, check the files that it names, and remove any file written later."""
        index = parts.get(INDEX, {})
        if index:
            self._files = dict(zip(map(str, index["clients"].tolist()), index["versions"].tolist(), strict=True))
        self._checkpointed = dict(self._files)
        needed = {self._file(*entry) for entry in self._files.items()}
        present = set(self._folder.glob("*.safetensors")) if self._folder else set()
        if lost := needed - present:
            raise _unusable(min(lost), "missing")
        if index:
            self._checksums = dict(zip(self._files, index["checksums"].tolist(), strict=True))
        for client, version in self._files.items():
            if zlib.crc32((file := self._file(client, version)).read_bytes()) != self._checksums[client]:
                raise _unusable(file, "damaged")
        for file in present - needed:
            file.unlink()
        self.update({owner: state for owner, state in parts.items() if owner != INDEX})

    def _write(self, client: str, state: State) -> None:
        file = self._file(client, version := self._checkpointed.get(client, 0) + 1)
        file.parent.mkdir(parents=True, exist_ok=True)
        # Copies, since safetensors refuses tensors that share memory.
        copies = {name: one.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, one in state.items()}
        file.write_bytes(content := save(copies))
        self._files[client], self._checksums[client] = version, zlib.crc32(content)

    def _file(self, client: str, version: int) -> Path:
        assert self._folder
        return self._folder / f"{client}-{version}.safetensors"


def _unusable(file: Path, fault: str) -> RunError:
    return RunError(f"{file} is {fault}; restore the file, or start a new run")
