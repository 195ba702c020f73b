"""Partitions that come from outside: the clients that the data names, and Flower Datasets' partitioners."""

import warnings
from typing import Any

import numpy as np

from fedalign.config.data import PartitionSettings
from fedalign.data.batching import Examples
from fedalign.data.columns import CLIENT_COLUMNS as CLIENT_COLUMNS
from fedalign.data.columns import find_clients
from fedalign.data.dataset import Data
from fedalign.data.partitions import Shares
from fedalign.data.sampling import Indices
from fedalign.errors import InputError
from fedalign.extras import require
from fedalign.imports import accepted_arguments, construct, load_object
from fedalign.seeding import derive_seed, numpy_rng, seeded_globals

_POSITION = "fedalign_position"


class NaturalClients:
    """The clients that a column of `data` names, in the order of their names. `seed` draws any sample of them."""

    def __init__(self, data: Data, settings: PartitionSettings, seed: int) -> None:
        self._data, self._column = data, client_column(data, settings)
        codes, names = data.column(self._column, "train", data.examples("train").rows)
        if (codes < 0).any():
            raise InputError(f"partition.column: {(codes < 0).sum():,} training examples have no {self._column}")
        present = np.unique(codes)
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
            'partition.name = "natural" needs data that names its clients: parquet or Hugging Face data with such a '
            'column, or folders with data.layout = "client/class", or text'
        )
    raise InputError(f"partition.column should name the clients' column, among {', '.join(data.columns)}")


def flower_shares(data: Data, examples: Examples, settings: PartitionSettings, seed: int, mix: int) -> Shares:
    """Divide the training `examples` with the partitioner that `settings` name. It sees every column but the images."""
    require("flwr_datasets", "a partitioner given by path", "flwr-datasets")
    from datasets import Dataset

    kind = load_object(settings.name, "partition.name")
    offered = {"num_partitions": settings.clients, "partition_by": "label", "alpha": settings.alpha}
    options = accepted_arguments(kind, offered | {"seed": derive_seed(seed, "partition", mix) % 2**32})
    for key, argument in (("alpha", "alpha"), ("clients", "num_partitions")):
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
            partitioner.dataset = Dataset.from_dict(
                columns | {"label": examples.labels, _POSITION: range(len(examples))}
            )
            parts = [partitioner.load_partition(client) for client in range(partitioner.num_partitions)]
            held = [np.array(part[:][_POSITION], np.int64) for part in parts]
        except Exception as error:
            raise InputError(f"partition.name: {settings.name} failed: {type(error).__name__}: {error}") from error
    sizes = np.array(list(map(len, held)))
    if not sizes.all():
        raise InputError(f"partition.name: {settings.name} gave client {sizes.argmin()} no examples")
    return Shares(np.concatenate(held), np.cumsum(sizes) - sizes, sizes)
