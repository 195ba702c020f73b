"""Ways to divide training examples among clients. Each scheme gives every example one owner."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import PartitionSettings
from fedalign.data.batching import Indices, ranks_in_group
from fedalign.errors import InputError


@dataclass(frozen=True)
class Shares:
    """Client c holds the examples at `positions[starts[c] : starts[c] + sizes[c]]`."""

    positions: Indices
    starts: Indices
    sizes: Indices

    @classmethod
    def of_owners(cls, owners: Indices, clients: int) -> "Shares":
        """The shares in which each example belongs to its entry in `owners`. An owner of −1 leaves it unused."""
        counts = np.bincount(owners + 1, minlength=clients + 1)
        return cls(np.argsort(owners, kind="stable"), np.cumsum(counts)[:-1], counts[1:])

    def of(self, client: int) -> Indices:
        """The positions of the client's examples."""
        return self.positions[self.starts[client] : self.starts[client] + self.sizes[client]]


def divide(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Shares:
    """Give every client at least one example, and (but for `shared`) every example to exactly one client."""
    count, clients = len(labels), settings.clients
    if settings.name == "shared":
        return Shares(np.arange(count), np.zeros(clients, np.int64), np.full(clients, count))
    if clients > count:
        raise InputError(f"partition.clients = {clients:,} is more than the {count:,} training examples to divide")
    # Separate generators, so that a client's mix of classes does not depend on the number of examples.
    mix_rng, example_rng = rng.spawn(2)
    shuffled = example_rng.permutation(count)
    owners = np.empty(count, np.int64)
    owners[shuffled] = _feed_empty_clients(_RULES[settings.name](labels[shuffled], settings, mix_rng), clients)
    return Shares.of_owners(owners, clients)


def _iid(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Indices:
    return np.arange(len(labels)) % settings.clients


def _dirichlet(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Indices:
    """Divide each class in proportions p ~ Dir(α) (Hsu et al., arXiv 1909.06335; Li et al., arXiv 2102.02079)."""
    owners = np.empty(len(labels), np.int64)
    held = np.zeros(settings.clients, np.int64)
    for members in _by_class(labels):
        log_weights = _log_gamma(settings.alpha, settings.clients, rng)
        if settings.balanced:
            log_weights[held * settings.clients >= len(labels)] = -np.inf
        counts = _apportion(len(members), log_weights, rng)
        owners[members] = np.repeat(np.arange(settings.clients), counts)
        held += counts
    return owners


def _quantity(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Indices:
    """Sizes in proportions p ~ Dir(α), classes mixed."""
    extra = _apportion(len(labels) - settings.clients, _log_gamma(settings.alpha, settings.clients, rng), rng)
    return np.repeat(np.arange(settings.clients), 1 + extra)


def _shards(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Indices:
    """Sort by label, cut into equal shards and deal them out (McMahan et al., arXiv 1602.05629)."""
    shards = settings.clients * settings.shards_per_client
    if shards > len(labels):
        raise InputError(
            f"partition.clients × partition.shards_per_client = {shards:,} shards is more than "
            f"the {len(labels):,} training examples to divide"
        )
    owner_of_shard = rng.permutation(shards) % settings.clients
    owners = np.empty(len(labels), np.int64)
    owners[np.argsort(labels, kind="stable")] = owner_of_shard[np.arange(len(labels)) * shards // len(labels)]
    return owners


def _labels(labels: Indices, settings: PartitionSettings, rng: np.random.Generator) -> Indices:
    """Each client draws its classes from those least drawn so far; a class is divided evenly among its holders."""
    classes, each = _by_class(labels), settings.labels_per_client
    if each > len(classes):
        raise InputError(f"partition.labels_per_client = {each} is more than the {len(classes)} classes to divide")
    if settings.clients * each < len(classes):
        raise InputError(
            f"partition.labels_per_client = {each} with {settings.clients} clients leaves some of the {len(classes)} "
            f"classes with no client; use at least {-(-len(classes) // settings.clients)}, or more clients"
        )
    drawn = np.zeros(len(classes))
    choices = np.empty((settings.clients, each), np.int64)
    for choice in choices:
        choice[:] = np.argpartition(drawn + rng.random(len(classes)), each - 1)[:each]
        drawn[choice] += 1
    owners = np.empty(len(labels), np.int64)
    for members, places in zip(classes, _by_class(choices.ravel()), strict=True):
        owners[members] = np.resize(places // each, len(members))
    return owners


_RULES: dict[str, Callable[[Indices, PartitionSettings, np.random.Generator], Indices]] = {
    "iid": _iid,
    "dirichlet": _dirichlet,
    "quantity": _quantity,
    "shards": _shards,
    "labels": _labels,
}


def _by_class(labels: Indices) -> list[Indices]:
    """The positions of each class that occurs."""
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    return [group for group in groups if len(group)]


def _log_gamma(alpha: float, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Logarithms of Gamma(α) draws, as Gamma(α + 1)·U^(1/α). The draws themselves underflow at small α."""
    alpha = min(max(alpha, 1e-100), 1e100)
    return np.log(rng.standard_gamma(alpha + 1, count)) - rng.standard_exponential(count) / alpha


def _apportion(total: int, log_weights: NDArray[np.float64], rng: np.random.Generator) -> Indices:
    """Whole counts that sum to `total`, each within one of its exact share and equal to it on average."""
    edges = np.cumsum(np.exp(log_weights - log_weights.max()))
    cuts = np.minimum(np.floor(edges / edges[-1] * total + rng.random()), total).astype(np.int64)
    return np.diff(cuts, prepend=0)


def _feed_empty_clients(owners: Indices, clients: int) -> Indices:
    """Move one example to each empty client, always from the largest. Redrawing instead might never end."""
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    if len(empty):
        owners[np.argsort(ranks_in_group(owners), kind="stable")[-len(empty) :]] = empty
    return owners
