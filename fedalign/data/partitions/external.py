"""Partitions that come from outside: the clients that the data names, a user's split file, or Flower Datasets."""

import hashlib
import json
import warnings
from typing import Any

import numpy as np

from fedalign.config.data import PartitionSettings
from fedalign.config.split_file import read_split_file
from fedalign.data.batching import Examples, Indices
from fedalign.data.columns import find_clients
from fedalign.data.dataset import Data
from fedalign.data.partitions.schemes import Shares
from fedalign.data.selection import SPLITS
from fedalign.errors import InputError
from fedalign.seeding import derive_seed, numpy_rng, seeded_globals
from fedalign.util.imports import accepted_arguments, construct, load_object, require

_POSITION = "fedalign_position"


class NaturalClients:
    """The clients that a column of `data` names, in the order of their names. `seed` draws any sample of them."""

    def __init__(self, data: Data, settings: PartitionSettings, seed: int) -> None:
        self._data, self._column = data, client_column(data, settings)
        codes, names = data.column(self._column, "train", data.examples("train").rows)
        if (codes < 0).any():
            raise InputError(f"partition.column: {(codes < 0).sum():,} training examples have no {self._column}")
        present = np.unique(codes)
        _note_lost_clients(data, self._column, present)
        if settings.max_clients and settings.max_clients < len(present):
            present = np.sort(numpy_rng(seed, "natural").choice(present, settings.max_clients, replace=False))
        self.names: list[str] = [str(names[code]) for code in present]
        # The last entry serves the code −1.
        self._client_of = np.full(len(names) + 1, -1)
        self._client_of[present] = np.arange(len(present))

    def owners(self, split: str, examples: Examples) -> Indices:
        """The client of each of these `examples` of `split`, or −1 if that client takes no part."""
        return self._client_of[self._data.column(self._column, split, examples.rows)[0]]

    def unseen(self, examples: Examples) -> tuple[list[str], Indices]:
        """The clients of these test `examples` that take no part, and each example's place among them, or −1."""
        codes, names = self._data.column(self._column, "test", examples.rows)
        is_unseen = (codes >= 0) & (self._client_of[codes] < 0)
        unseen = np.unique(codes[is_unseen])
        return [str(names[code]) for code in unseen], np.where(is_unseen, np.searchsorted(unseen, codes), -1)


def client_column(data: Data, settings: PartitionSettings) -> str:
    """The column of `data` that names each example's client."""
    if found := find_clients(data.columns, settings.column or data.client_column):
        return found
    if not data.columns:
        raise InputError(
            'partition.name = "natural" needs data that names its clients: a table, parquet or Hugging Face data with '
            'a column that partition.column names, or folders with data.layout = "client/class", or text'
        )
    raise InputError(f"partition.column should name the clients' column, among {', '.join(data.columns)}")


def with_split_digest(fingerprint: str, settings: PartitionSettings, data: Data | None = None) -> str:
    """The data's fingerprint, extended by what no config holds: a split file's indices, or the columns of `data`."""
    fingerprint += _partitioner_feed(data, settings) if data else ""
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


def shares_from_file(data: Data, settings: PartitionSettings) -> Shares:
    """Divide the training examples as `partition.file` says. Its indices count through the source's whole split."""
    rows, source_size, selected_by = data.examples("train").rows, data.source_size, data.selected_by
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


def _partitioner_feed(data: Data, settings: PartitionSettings) -> str:
    """How a Flower partitioner is fed the data, where its settings do not say. It is part of a run's fingerprint."""
    if ":" not in settings.name:
        return ""
    kind = _partitioner(settings)
    if _cuts_in_order(kind):
        return "-shuffled"
    return "" if _partition_by(data, settings, kind) == "label" else "-column"


def flower_shares(data: Data, examples: Examples, settings: PartitionSettings, seed: int, mix: int) -> Shares:
    """Divide the training `examples` with the partitioner that `settings` name. It sees every column but the images."""
    kind = _partitioner(settings)
    from datasets import Dataset

    column, order = _partition_by(data, settings, kind), np.arange(len(examples))
    if _cuts_in_order(kind):
        order = numpy_rng(seed, "partition", mix).permutation(order)
    elif column == "label" and _takes_ids(kind) and not (settings.column or "partition_by" in settings.args):
        raise InputError(f"{settings.name} would make clients of the labels; name their column in partition.column")
    examples = examples[order]
    offered = {"num_partitions": settings.clients, "partition_by": column, "alpha": settings.alpha}
    options = accepted_arguments(kind, offered | {"seed": derive_seed(seed, "partition", mix) % 2**32})
    for key, argument in (("alpha", "alpha"), ("clients", "num_partitions"), ("column", "partition_by")):
        is_changed = getattr(settings, key) != PartitionSettings.model_fields[key].default
        if is_changed and (argument not in options or argument in settings.args):
            raise InputError(f"partition.{key} does nothing with this {settings.name}; remove it")
    columns: dict[str, Any] = {}
    for name in data.columns:
        codes, values = data.column(name, "train", examples.rows)
        columns[name] = [values[code] if code >= 0 else None for code in codes]
    with seeded_globals(seed, "partition", mix):
        partitioner = construct(kind, options | settings.args, "partition.name")
        try:
            partitioner.dataset = Dataset.from_dict(columns | {"label": examples.labels, _POSITION: order})
            parts = [partitioner.load_partition(client) for client in range(partitioner.num_partitions)]
            held = [np.array(part[:][_POSITION], np.int64) for part in parts]
        except Exception as error:
            raise InputError(f"partition.name: {settings.name} failed: {type(error).__name__}: {error}") from error
    sizes = np.array(list(map(len, held)))
    if not sizes.all():
        raise InputError(f"partition.name: {settings.name} gave client {sizes.argmin()} no examples")
    return Shares(np.concatenate(held), np.cumsum(sizes) - sizes, sizes)


def _partitioner(settings: PartitionSettings) -> Any:
    require("flwr_datasets", "a partitioner given by path", "flwr-datasets")
    return load_object(settings.name, "partition.name")


def _derives_from(kind: Any, *names: str) -> bool:
    return any(
        base.__module__.startswith("flwr_datasets") and base.__name__ in names for base in getattr(kind, "__mro__", ())
    )


def _cuts_in_order(kind: Any) -> bool:
    """Whether the partitioner `kind` takes no seed, and so needs rows that are shuffled already."""
    return _derives_from(kind, "IidPartitioner", "SizePartitioner", "IdToSizeFncPartitioner")


def _takes_ids(kind: Any) -> bool:
    return _derives_from(kind, "NaturalIdPartitioner", "GroupedNaturalIdPartitioner")


def _partition_by(data: Data, settings: PartitionSettings, kind: Any) -> str:
    """The column to offer the partitioner `kind`."""
    is_offered = "partition_by" not in settings.args and accepted_arguments(kind, {"partition_by": "label"})
    if not is_offered or settings.column == "label":
        return "label"
    if settings.column:
        return client_column(data, settings)
    return (_takes_ids(kind) and find_clients(data.columns, data.client_column)) or "label"


def _note_lost_clients(data: Data, column: str, present: Indices) -> None:
    codes, names = data.column(column, "train", np.arange(data.source_size))
    if len(lost := np.setdiff1d(codes[codes >= 0], present)):
        warnings.warn(
            f"{len(lost):,} of the {len(lost) + len(present):,} clients, such as {names[lost[0]]!r}, have no training "
            f"example left by {' and '.join(data.selected_by)}, and take no part",
            stacklevel=1,
        )
