"""A user's own partition: a JSON file of each client's indices into the whole training set, in its source's order."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fedalign.config.data import PartitionSettings
from fedalign.data.partitions import Shares
from fedalign.data.sampling import Indices
from fedalign.errors import InputError

MAX_FILE_BYTES = 128 * 2**20
FORMS = '[[0, 5], [1, 2]] or {"0": [0, 5], "1": [1, 2]}'


def read_split_file(path: str | Path) -> dict[str, list[int]]:
    """Each client's indices, by its name in the file, in the order of the clients' numbers."""
    content = _parse(Path(path))
    if isinstance(content, dict) and _holds_clients(content.get("clients")):
        content = content["clients"]
    if isinstance(content, list):
        content = {str(client): indices for client, indices in enumerate(content)}
    if not isinstance(content, dict) or not content:
        raise InputError(f"partition.file: {path} should list each client's indices, as {FORMS}")
    clients = {}
    for name in sorted(content, key=_natural_order):
        if not isinstance(content[name], list):
            raise InputError(f"partition.file: {path}: client {name!r} should be a list of indices, as in {FORMS}")
        clients[name] = [index if type(index) is int else _as_index(index, name, path) for index in content[name]]
    return clients


def with_split_digest(fingerprint: str, settings: PartitionSettings) -> str:
    """The data's fingerprint, extended by a split file's indices, since a config holds only its path."""
    if settings.name != "file" or not settings.file:
        return fingerprint
    indices = json.dumps(list(read_split_file(settings.file).values()))
    return f"{fingerprint}-{hashlib.sha256(indices.encode()).hexdigest()[:16]}"


def shares_from_file(settings: PartitionSettings, rows: Indices, source_size: int) -> Shares:
    """`rows` are the source indices of the training examples that the data settings kept."""
    if not settings.file:
        raise InputError('partition.name = "file" needs partition.file, a JSON file of indices per client')
    clients, where = read_split_file(settings.file), f"partition.file: {settings.file}"
    if len(clients) != settings.clients:
        raise InputError(f"{where} has {len(clients)} clients, but partition.clients = {settings.clients}")
    names, owners = list(clients), [-1] * source_size
    for client, (name, indices) in enumerate(clients.items()):
        for index in indices:
            if not 0 <= index < source_size:
                raise InputError(f"{where}: client {name!r} has index {index}, outside 0 to {source_size - 1}")
            if owners[index] >= 0:
                raise InputError(f"{where}: index {index} is given twice, to {names[owners[index]]!r} and to {name!r}")
            owners[index] = client
    shares = Shares.of_owners(np.array(owners, np.int64)[rows], len(clients))
    if not shares.sizes.all():
        name = names[shares.sizes.argmin()]
        cause = " left by data.classes, data.train_size and data.validation" if clients[name] else ""
        raise InputError(f"{where}: client {name!r} has no examples{cause}")
    return shares


def _parse(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ValueError(f"the key {key!r} appears twice")
            table[key] = value
        return table

    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"partition.file: cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"partition.file: {path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return json.loads(content, object_pairs_hook=unique)  # from bytes, it detects UTF-16 and byte-order marks
    except (ValueError, RecursionError) as error:
        raise InputError(f"partition.file: {path} is not valid JSON: {error}") from None


def _holds_clients(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, list) for item in value))


def _natural_order(name: str) -> list[tuple[int, str]]:
    """client_2 before client_10, however the file orders its keys."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", name)
    ]


def _as_index(value: Any, client: str, path: str | Path) -> int:
    """Other tools write 3 as 3.0 or "3"."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value):
        return int(value)
    raise InputError(f"partition.file: {path}: client {client!r} has {json.dumps(value)[:40]}, which is not an index")
