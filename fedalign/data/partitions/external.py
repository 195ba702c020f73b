"""Partitions that come from outside: the clients that the data names, and Flower Datasets' partitioners."""

import warnings
from typing import Any

import numpy as np

from fedalign.config.data import PartitionSettings
from fedalign.data.batching import Examples
from fedalign.data.columns import CLIENT_COLUMNS as CLIENT_COLUMNS
from fedalign.data.columns import find_clients
from fedalign.data.dataset import Data
from fedalign.data.partitions.schemes import Shares
from fedalign.data.sampling import Indices
from fedalign.errors import InputError
from fedalign.seeding import derive_seed, numpy_rng, seeded_globals
from fedalign.util.extras import require
from fedalign.util.imports import accepted_arguments, construct, load_object

_POSITION = "fedalign_position"


class NaturalClients:
    """The clients that a column of `data` names, in the order of their names. `seed` draws any sample of them."""

    def __init__(self, data: Data, settings: PartitionSettings, seed: int) -> None:
        self._data, self._column = data, client_column(data, settings)
        codes, names = data.column(self._column, "train", data.examples("train").rows)
        if (codes < 0).any():
            raise InputError(f"partition.column: {(codes < 0).sum():,} training examples have no {self._column}")
        present = np.unique(codes)
        _warn_of_lost_clients(data, self._column, present)
        if settings.max_clients and settings.max_clients < len(present):
            present = np.sort(numpy_rng(seed, "natural").choice(present, settings.max_clients, replace=False))
        self.names: list[str] = [str(names[code]) for code in present]
        # The last entry serves the code −1.
        self._client_of = np.full(len(names) + 1, -1)
        self._client_of[present] = np.arange(len(present))

    def owners(self, split: str, examples: Examples) -> Indices:
        """The client of each of these `examples` of `split`, or −1 if it is none of ours."""
        return self._client_of[self._data.column(self._column, split, examples.rows)[0]]


def client_column(data: Data, settings: PartitionSettings) -> str:
    if found := find_clients(data.columns, settings.column or data.client_column):
        return found
    if not data.columns:
        raise InputError(
            'partition.name = "natural" needs data that names its clients: a table, parquet or Hugging Face data with '
            'a column that partition.column names, or folders with data.layout = "client/class", or text'
        )
    raise InputError(f"partition.column should name the clients' column, among {', '.join(data.columns)}")


def partitioner_feed(data: Data, settings: PartitionSettings) -> str:
    """How a Flower partitioner is fed the data, where its settings do not say. It is part of a run's fingerprint."""
    if ":" not in settings.name:
        return ""
    kind = _partitioner(settings)
    return "-shuffled" if _cuts_in_order(kind) else "-column" * (_partition_by(data, settings, kind) != "label")


def flower_shares(data: Data, examples: Examples, settings: PartitionSettings, seed: int, mix: int) -> Shares:
    """Divide the training `examples` with the partitioner that `settings` name. It sees every column but the images."""
    kind = _partitioner(settings)
    from datasets import Dataset

    column, order = _partition_by(data, settings, kind), np.arange(len(examples))
    if _cuts_in_order(kind):
        order = numpy_rng(seed, "partition", mix).permutation(order)
    elif column == "label" and _takes_ids(kind) and not (settings.column or "partition_by" in settings.args):
        warnings.warn(
            f"{settings.name} makes clients of the labels; name their column in partition.column", stacklevel=1
        )
    examples = examples[order]
    offered = {"num_partitions": settings.clients, "partition_by": column, "alpha": settings.alpha}
    options = accepted_arguments(kind, offered | {"seed": derive_seed(seed, "partition", mix) % 2**32})
    for key, argument in (("alpha", "alpha"), ("clients", "num_partitions"), ("column", "partition_by")):
        is_changed = getattr(settings, key) != PartitionSettings.model_fields[key].default
        if is_changed and (argument not in options or argument in settings.args):
            warnings.warn(f"partition.{key} does nothing with this {settings.name}", stacklevel=1)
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


def _is_one_of(kind: Any, *names: str) -> bool:
    return any(
        base.__module__.startswith("flwr_datasets") and base.__name__ in names for base in getattr(kind, "__mro__", ())
    )


def _cuts_in_order(kind: Any) -> bool:
    """These take no seed, and count on rows that are shuffled already."""
    return _is_one_of(kind, "IidPartitioner", "SizePartitioner", "IdToSizeFncPartitioner")


def _takes_ids(kind: Any) -> bool:
    return _is_one_of(kind, "NaturalIdPartitioner", "GroupedNaturalIdPartitioner")


def _partition_by(data: Data, settings: PartitionSettings, kind: Any) -> str:
    """The column to offer the partitioner `kind`."""
    is_offered = "partition_by" not in settings.args and accepted_arguments(kind, {"partition_by": "label"})
    if not is_offered or settings.column == "label":
        return "label"
    if settings.column:
        return client_column(data, settings)
    return (_takes_ids(kind) and find_clients(data.columns, data.client_column)) or "label"


def _warn_of_lost_clients(data: Data, column: str, present: Indices) -> None:
    codes, names = data.column(column, "train", np.arange(data.source_size))
    if len(lost := np.setdiff1d(codes[codes >= 0], present)):
        warnings.warn(
            f"{len(lost):,} of the {len(lost) + len(present):,} clients, such as {names[lost[0]]!r}, have no training "
            f"example left by {' and '.join(data.selected_by)}, and take no part",
            stacklevel=1,
        )
