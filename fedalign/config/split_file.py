"""Read a split file: JSON that lists each client's indices into the whole training set."""

import json
import re
from pathlib import Path
from typing import Any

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
    """A sort key that puts client_2 before client_10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", name)
    ]


def _as_index(value: Any, client: str, path: str | Path) -> int:
    """`value` as an index. Other tools write 3 as 3.0 or "3"."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value):
        return int(value)
    raise InputError(f"partition.file: {path}: client {client!r} has {json.dumps(value)[:40]}, which is not an index")
