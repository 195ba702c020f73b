"""A user's own partition: a JSON file of each client's indices into the whole training set, in its source's order."""

import hashlib
import json
import warnings
from collections.abc import Sequence

import numpy as np

from fedalign.config.data import PartitionSettings
from fedalign.config.split_file import FORMS, MAX_FILE_BYTES, read_split_file
from fedalign.data.dataset import Data
from fedalign.data.partitions.external import client_column, partitioner_feed
from fedalign.data.partitions.schemes import Shares
from fedalign.data.sampling import Indices
from fedalign.data.selection import SPLITS
from fedalign.errors import InputError

__all__ = ["FORMS", "MAX_FILE_BYTES", "read_split_file", "shares_from_file", "with_split_digest"]


def with_split_digest(fingerprint: str, settings: PartitionSettings, data: Data | None = None) -> str:
    """The data's fingerprint, extended by what no config holds: a split file's indices, or the columns of `data`."""
    fingerprint += partitioner_feed(data, settings) if data else ""
    if data and data.columns and (settings.name == "natural" or ":" in settings.name):
        digest = hashlib.sha256()
        for name in [client_column(data, settings)] if settings.name == "natural" else data.columns:
            for split in SPLITS:
                digest.update(data.column(name, split, data.examples(split).rows)[0].tobytes())
        return f"{fingerprint}-{digest.hexdigest()[:16]}"
    if settings.name != "file" or not settings.file:
        return fingerprint
    indices = json.dumps(list(read_split_file(settings.file).values()))
    return f"{fingerprint}-{hashlib.sha256(indices.encode()).hexdigest()[:16]}"


def shares_from_file(
    settings: PartitionSettings, rows: Indices, source_size: int, selected_by: Sequence[str] = ("data's settings",)
) -> Shares:
    """`rows` are the source indices of the training examples that the settings `selected_by` kept."""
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
        cause = f" left by {' and '.join(selected_by)}" if clients[name] else ""
        raise InputError(f"{where}: client {name!r} has no examples{cause}")
    listed, kept = sum(map(len, clients.values())), int(shares.sizes.sum())
    # A file that covers every kept example gives just what the settings ask for.
    if kept < min(listed, len(rows)):
        warnings.warn(
            f"{where} lists {listed:,} examples, but the clients train on {kept:,}: the rest are removed by "
            f"{' and '.join(selected_by)}, since its indices count through all {source_size:,} training examples",
            stacklevel=1,
        )
    return shares
