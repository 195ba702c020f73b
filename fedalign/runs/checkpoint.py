"""A checkpoint: one safetensors file, written whole or not at all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedalign.errors import InputError
from fedalign.models.backbone import Backbone, weights_fingerprint
from fedalign.runs.migrations.checkpoints import migrated_parts
from fedalign.runs.record import FORMAT, check_format
from fedalign.util.files import replacing

# Between a part's name and a tensor's.
_SEPARATOR = "|"


@dataclass(frozen=True)
class Checkpoint:
    """What the round after `round` needs: for each named part, its tensors."""

    round: int
    parts: dict[str, dict[str, Tensor]]

    def under(self, owner: str) -> dict[str, dict[str, Tensor]]:
        """The parts whose names begin with `owner/`, by the rest of their names."""
        prefix = f"{owner}/"
        return {key.removeprefix(prefix): part for key, part in self.parts.items() if key.startswith(prefix)}

    def model(self, part: str, names: Sequence[str]) -> dict[str, Tensor]:
        """A part in the model's own order, which the file does not keep."""
        tensors = self.parts.get(part, {})
        if odd := tensors.keys() ^ set(names):
            raise InputError(f"the checkpoint does not match the model, as in {min(odd)!r}; has its code changed?")
        return {name: tensors[name] for name in names}

    def without_backbone(self, backbone: Backbone) -> "Checkpoint":
        """Refuse any other frozen weights than those of `backbone`, and leave out any copies that were saved."""
        if not backbone.tensors:
            return self
        if "backbone" in self.parts:
            digest = bytes(self.parts["backbone"]["digest"].tolist()).decode()
        else:
            saved = self.parts.get("model", {})
            digest = weights_fingerprint({name: saved[name] for name in backbone.tensors if name in saved})
        if digest != backbone.digest:
            raise InputError("the model's frozen weights have changed since the checkpoint was written")
        return Checkpoint(self.round, {key: backbone.without(part) for key, part in self.parts.items()})

    def write(self, path: Path, private_facts: Mapping[str, Any] | None = None) -> None:
        """With `private_facts`, which a private run keeps out of its summary, only the file's owner can read it."""
        tensors = {
            f"{key}{_SEPARATOR}{name}": tensor.cpu()
            for key, part in self.parts.items()
            for name, tensor in part.items()
        }
        metadata = {"format": str(FORMAT), "round": str(self.round), "digest": weights_fingerprint(tensors)}
        if private_facts:
            metadata["facts"] = json.dumps(private_facts)
        write_tensors(path, tensors, metadata, mode=0o600 if private_facts else 0o666)


def read_checkpoint(path: Path) -> Checkpoint:
    parts: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version, round_number = int(metadata["format"]), int(metadata["round"])
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118  (it is no mapping)
        if "digest" in metadata and metadata["digest"] != weights_fingerprint(tensors):
            raise ValueError("its tensors are not those that were written")
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}); restore it from a backup, or start a run in another folder"
        ) from None
    check_format(version, path)
    for key, tensor in tensors.items():
        part, _, name = key.partition(_SEPARATOR)
        parts.setdefault(part, {})[name] = tensor
    return Checkpoint(round_number, parts if version == FORMAT else migrated_parts(parts, path.parent))


def read_private_facts(path: Path) -> dict[str, Any]:
    """The `private_facts` of the checkpoint at `path`; none if it cannot be read."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get("facts", "{}"))
    except (SafetensorError, OSError, ValueError):
        return {}


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None, *, mode: int = 0o666
) -> None:
    """Write a safetensors file, whole or not at all."""
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu()
        # safetensors refuses tensors that share memory.
        address = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    with replacing(path) as scratch:
        scratch.touch(mode)
        scratch.write_bytes(save(separate, metadata))
